"""Widens stored floats for arithmetic, and narrows results back with one rounding."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..ir.elements import BF16, E8M0, F16, F32, F64, TF32, Array, Element, FloatFormat

DIRECTED = ("zero", "down", "up")
SMALLEST_NORMAL_F32 = np.float32(2.0**-126)
_WORTH_A_TABLE, _WORTH_BIT_TRICKS = 1024, 16384
_TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "even": np.rint,
    "zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
    "away": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def widen(stored: Array, element: Element) -> Array:
    """The exact values, as float32 (float64 for f64)."""
    if stored.dtype.kind == "f":
        return stored
    if element is BF16:
        bits = _packed(stored).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    stored = _packed(stored)
    if element is F16 and stored.size >= _WORTH_BIT_TRICKS and _shifts_widen(stored):
        bits = np.left_shift(stored.view(np.int16), 13, dtype=np.int32)
        bits &= ~(7 << 28)  # the copies of the sign
        return np.multiply(values := bits.view(np.float32), 2.0**112, out=values)
    return _values(element.format).take(stored, mode="wrap")


def _shifts_widen(halves: Array) -> bool:
    """Not infinities and NaN; nor subnormals, if some library has the CPU flush them."""
    is_finite = halves.max() < 0xFC00 and halves.view(np.int16).max() < 0x7C00
    return bool(is_finite and SMALLEST_NORMAL_F32 / 2 * 2)


def _packed(tile: Array) -> Array:
    """NumPy converts short strided rows slowly, and copies them fast if each is one element."""
    if tile.flags.c_contiguous or tile.size < _WORTH_A_TABLE or tile.strides[-1] != tile.itemsize:
        return tile
    return tile.view(f"V{tile.shape[-1] * tile.itemsize}").copy().view(tile.dtype)


def narrow(values: Array, element: Element, rounding: str = "even") -> Array:
    """Rounds float32 or float64 values to `element`, as the GPU's conversions do."""
    if element is F64:
        return values.astype(np.float64, copy=False)
    if rounding == "even":
        if element is F32:
            return values.astype(np.float32, copy=False)
        if element is F16:
            return _to_float16(values)
        if element is BF16 and values.dtype == np.float32:
            return _to_bfloat16(values)
        if element is TF32 and values.dtype == np.float32:
            rounded = (_rounded_bits(values, 13) << 13).view(np.float32)
            return (
                np.where(is_nan, values, rounded) if (is_nan := np.isnan(values)).any() else rounded
            )
    if element is F32 and rounding in DIRECTED:
        nearest = values.astype(np.float32)
        return directed(nearest, values - nearest, rounding)
    if element.bits <= 8 and values.dtype == np.float32 and values.size >= _WORTH_A_TABLE:
        # The high half with a sticky last bit keeps all that so short a mantissa depends on.
        bits = values.view(np.uint32)
        return _narrowed(element, rounding).take((bits & 0xFFFF) + 0xFFFF >> 16 | bits >> 16)
    assert element.format is not None
    rounded = _round(values.astype(np.float64), element.format, rounding, element.bits <= 8)
    if element.bits <= 8:
        return _encode(rounded, element.format)
    return narrow(rounded.astype(np.float32), F32 if element is TF32 else element)


def directed(nearest: Array, error: Array, rounding: str) -> Array:
    """Rounds toward zero, down or up. `error` has the sign of the exact value less `nearest`."""
    is_negative, is_low, is_high = np.signbit(nearest), error > 0, error < 0
    # A float's bits count its steps away from zero, through the subnormals and up to infinity.
    if rounding == "zero":
        steps = -(is_low & is_negative | is_high & ~is_negative).view(np.int8)
    else:
        outward = 1 - 2 * is_negative.view(np.int8)
        steps = outward * is_low if rounding == "up" else -outward * is_high
    return (nearest.view(f"i{nearest.itemsize}") + steps).view(nearest.dtype)


@cache
def _narrowed(element: Element, rounding: str) -> Array:
    """For each high half of a float32."""
    with np.errstate(all="ignore"):
        return narrow(widen(np.arange(1 << 16), BF16).astype(np.float64), element, rounding)


def _to_float16(values: Array) -> Array:
    """Adding 2^13 times a number's leading power of two leaves its rounded significand."""
    is_worth_it = values.dtype == np.float32 and values.size >= _WORTH_BIT_TRICKS
    if not (is_worth_it and (magnitudes := np.abs(values)).max() < 65536):
        return values.astype(np.float16).view(np.uint16)
    power = np.maximum(magnitudes, np.float32(2.0**-14)).view(np.uint32)
    power &= 0x7F800000
    power += 13 << 23
    magnitudes += power.view(np.float32)
    power -= 126 << 23
    power >>= 13
    power += magnitudes.view(np.uint32)  # its exponent falls out of the low half
    sign = np.right_shift(values.view(np.uint32), 16, out=magnitudes.view(np.uint32))
    sign &= 0x8000
    power |= sign
    return power.astype(np.uint16)


def _rounded_bits(values: Array, dropped: int) -> Array:
    """Adding just under half a step, plus the last kept bit, rounds ties to even."""
    bits = values.view(np.uint32)
    rounded = bits >> dropped
    rounded &= 1
    rounded += bits
    rounded += (1 << dropped - 1) - 1
    rounded >>= dropped
    return rounded


def _to_bfloat16(values: Array) -> Array:
    result = _rounded_bits(values, 16).astype(np.uint16)
    if (is_nan := np.isnan(values)).any():
        result[is_nan] = 0x7FFF
    return result


def flush(values: Array) -> Array:
    """Subnormal float32 values become zeros of the same sign."""
    return values * (np.abs(values) >= SMALLEST_NORMAL_F32)


def quieted(values: Array) -> Array:
    """A GPU treats every NaN as quiet. C's fmax, fmin and pow do not pass over a signalling one."""
    return values * 1


@cache
def _values(format: FloatFormat) -> Array:
    """The value of every bit pattern."""
    steps = 1 << format.mantissa_bits
    exponent, mantissa = np.divmod(np.arange(steps << format.exponent_bits), steps)
    if format is E8M0.format:
        values = np.ldexp(1.0, exponent - format.bias)
    else:
        significand = mantissa / steps + (exponent > 0)
        values = np.ldexp(significand, np.maximum(exponent, 1) - format.bias)
    if format.specials == "ieee":
        values[-steps:] = [np.inf] + [np.nan] * (steps - 1)
    elif format.specials == "nan":
        values[-1] = np.nan
    return (np.concatenate([values, -values]) if format.signed else values).astype(np.float32)


@cache
def _finite_magnitudes(format: FloatFormat) -> Array:
    values = _values(format)[: 1 << format.exponent_bits + format.mantissa_bits]
    return values[np.isfinite(values)]


def _round(values: Array, format: FloatFormat, rounding: str, saturate: bool) -> Array:
    lowest_exponent = 1 - format.bias - (format is E8M0.format)
    exponent = np.maximum(np.frexp(values)[1] - 1, lowest_exponent) - format.mantissa_bits
    rounded = np.ldexp(_TO_INTEGER[rounding](np.ldexp(values, -exponent)), exponent)
    if saturate:
        largest = float(_finite_magnitudes(format)[-1])
        return np.clip(rounded, -largest, largest)
    largest = (2 - 2.0**-format.mantissa_bits) * 2.0**format.bias
    top = largest if rounding in ("zero", "down") else np.inf
    bottom = -largest if rounding in ("zero", "up") else -np.inf
    overflowed = np.isfinite(values) & (np.abs(rounded) > largest)
    return np.where(overflowed, np.where(values > 0, top, bottom), rounded)


def _encode(rounded: Array, format: FloatFormat) -> Array:
    width = format.exponent_bits + format.mantissa_bits
    bits = np.searchsorted(_finite_magnitudes(format), np.abs(rounded))
    if format.signed:
        bits |= np.signbit(rounded).astype(bits.dtype) << width
    return np.where(np.isnan(rounded), (1 << width) - 1, bits).astype(np.uint8)
