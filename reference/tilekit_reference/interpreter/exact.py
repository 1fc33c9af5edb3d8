"""Arithmetic with exactly one rounding, where NumPy has none: fma and the directed modes.

Narrow formats are computed in float64 and rounded to odd, which keeps what a later rounding to
fewer bits needs to know. float64 itself has nothing wider, so it keeps each rounding's error as a
second float, and uses rationals where that would overflow or underflow.
"""

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ..ir.elements import BF16, F16, F32, F64, Array, Element
from .floats import directed, narrow

_NEAREST: dict[str, Callable[..., Any]] = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "fma": lambda x, y, z: x * y + z,
    "sqrt": np.sqrt,
}
_F32_TIE = 1 << 31
"""The 29 bits of a float64 that float32 drops, moved to the top of 32."""
TINY_PRODUCT = 2.0**-900
"""The error of a smaller float64 product may underflow."""
_FEW = 32
"""Picking out one element in this many costs about as much as a test of them all."""


def compute(name: str, element: Element, rounding: str, *operands: Array) -> Array:
    """Applies op `name` to widened operands, and returns the result as stored."""
    if name == "fma" and rounding == "even":
        if element is F64:
            return _in_pieces(_fma_f64, 1 << 13, *operands)
        if element is F32:
            return _in_pieces(_fma_f32, 1 << 16, *operands)
        if element in (F16, BF16):
            return _fma_16(element, *operands)
    elif element is F32 or element is F64:
        size = 1 << 13 if element is F64 else 1 << 15
        return _in_pieces(partial(_directed, name, element, rounding), size, *operands)
    return _by_float64(name, element, rounding, *operands)


def _directed(name: str, element: Element, rounding: str, *operands: Array) -> Array:
    if element is F32 and name not in ("addf", "subf"):
        return _by_float64(name, element, rounding, *operands)
    nearest, error = _with_error(name, *operands)
    result = directed(nearest, error, rounding)
    if rounding == "down" and (terms := _as_sum(name, *operands)):
        result = _signed_zero(result, *terms, rounding)
    if not (is_known := np.isfinite(error)).all():
        chosen = [operand[~is_known] for operand in operands]
        result[~is_known] = (
            _by_rationals(name, rounding, *chosen)
            if element is F64
            else _by_float64(name, element, rounding, *chosen)
        )
    return result


def _with_error(name: str, x: Array, *rest: Array) -> tuple[Array, Array]:
    """The nearest result, and a number with the sign of what it lacks: not finite if unknown."""
    if name == "fma":  # Boldo and Muller's error of a fused multiply-add
        product, error = _two_product(x, rest[0])
        nearest = _nearest_sum(product, error, rest[1])
        addend, low = _two_sum(rest[1], error)
        total, carry = _two_sum(product, addend)
        return nearest, total - nearest + carry + low
    if terms := _as_sum(name, x, *rest):
        return _two_sum(*terms)
    if name == "mulf":
        return _two_product(x, rest[0])
    nearest = _NEAREST[name](x, *rest)
    divisor = rest[0] if name == "divf" else nearest
    product, error = _two_product(nearest, divisor)
    return nearest, (x - product - error) * np.copysign(1, divisor)


def _by_float64(name: str, element: Element, rounding: str, *operands: Array) -> Array:
    wide = [operand.astype(np.float64) for operand in operands]
    if terms := _as_sum(name, *wide):
        return narrow(_signed_zero(_sum_to_odd(*terms), *terms, rounding), element, rounding)
    # A float64 product is exact, and a quotient or root is never within an ulp of a float32.
    return narrow(_NEAREST[name](*wide), element, rounding)


def _as_sum(name: str, x: Array, *rest: Array) -> tuple[Array, Array] | None:
    if name == "fma":
        return x * rest[0], rest[1]
    if name in ("addf", "subf"):
        return x, rest[0] if name == "addf" else -rest[0]
    return None


def _signed_zero(total: Array, x: Array, y: Array, rounding: str) -> Array:
    """Terms that cancel give -0 when rounding down."""
    if rounding != "down":
        return total
    return np.where((total == 0) & (np.signbit(x) | np.signbit(y)), -0.0, total)


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def _was_rounded(total: Array, x: Array, y: Array) -> Array:
    """Taking the larger term from a rounded sum is exact, so it cannot give the other back."""
    return (total - x != y) | (total - y != x)


def _sum_to_odd(x: Array, y: Array) -> Array:
    total, error = _two_sum(x, y)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def _in_pieces(function: Callable[..., Array], size: int, *operands: Array) -> Array:
    """Applies it to `size` elements at a time, so that its temporaries stay in the cache."""
    full = np.broadcast_arrays(*operands)
    flat, result = [v.reshape(-1) for v in full], np.empty(full[0].size, full[0].dtype)
    for start in range(0, len(result), size):
        result[start : start + size] = function(*(v[start : start + size] for v in flat))
    return result.reshape(full[0].shape)


def _fma_f32(x: Array, y: Array, z: Array) -> Array:
    product, addend = np.multiply(x, y, dtype=np.float64), z.astype(np.float64)
    total = product + addend
    result = total.astype(np.float32)
    # Rounding twice goes wrong only on a tie, and ties lie elsewhere among the subnormals.
    doubtful = total.view(np.uint64).astype(np.uint32) << 3 == _F32_TIE
    if not np.abs(result).min() > np.float32(2.0**-126):
        doubtful |= (np.abs(result) <= np.float32(2.0**-126)) & (total != 0)
    # A short factor, such as 2.5, makes many ties that are true ones.
    if np.count_nonzero(doubtful) > doubtful.size // _FEW:
        doubtful &= _was_rounded(total, product, addend)
    if (chosen := np.flatnonzero(doubtful)).size:
        result[chosen] = _sum_to_odd(product[chosen], addend[chosen])
    return result


def _fma_16(element: Element, x: Array, y: Array, z: Array) -> Array:
    """The product is exact in float32, so only a sum that lands on a tie can round wrongly."""
    assert element.format is not None
    total = (product := x * y) + z
    result, tie = narrow(total, element), 1 << 22 - element.format.mantissa_bits
    magnitude = np.abs(total)
    doubtful = total.view(np.uint32) & 2 * tie - 1 == tie
    # Subnormals have their ties elsewhere, and a bfloat16 product can underflow or overflow.
    doubtful |= ~(magnitude < np.inf) | (magnitude < (2.0**-14 if element is F16 else 2.0**-100))
    if doubtful.any():
        doubtful &= (x != 0) & (y != 0) | np.isnan(product)
        chosen = (v[doubtful] for v in np.broadcast_arrays(x, y, z))
        result[doubtful] = _by_float64("fma", element, "even", *chosen)
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers of at most 26 bits. Adding half a step and cutting rounds to nearest."""
    high = (x.view(np.int64) + (1 << 26) & -1 << 27).view(np.float64)
    return high, x - high


def _two_product(x: Array, y: Array) -> tuple[Array, Array]:
    """Dekker's product and its exact error, which is not finite if it overflows or underflows."""
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    error = x_high * y_high
    error -= product
    x_high *= y_low
    y_high *= x_low
    x_low *= y_low
    for term in (x_high, y_high, x_low):
        error += term
    if not np.abs(product).min() >= TINY_PRODUCT:
        error[(np.abs(product) < TINY_PRODUCT) & (x != 0) & (y != 0)] = np.nan
    return product, error


def _nearest_sum(product: Array, error: Array, z: Array) -> Array:
    """Boldo and Melquiond's emulation of fma, which holds where its result is finite."""
    total, carry = _two_sum(z, product)
    rest = carry + error
    result = total - (0.0 - rest)  # adding a rest of +0 would lose a total of -0
    # The rest's own rounding matters only where it left so few bits that the sum can be a tie.
    if (doubtful := rest.view(np.uint64) << 32 == 0).any():
        doubtful &= _was_rounded(rest, carry, error)
    if (chosen := np.flatnonzero(doubtful)).size:
        result[chosen] = total[chosen] + _sum_to_odd(carry[chosen], error[chosen])
    return result


def _fma_f64(x: Array, y: Array, z: Array) -> Array:
    product, error = _two_product(x, y)
    result = _nearest_sum(product, error, z)
    if (extreme := ~np.isfinite(result)).any():
        extreme &= ~np.isnan(product)
    if extreme.any():
        result[extreme] = _by_rationals("fma", "even", x[extreme], y[extreme], z[extreme])
    return result


def _by_rationals(name: str, rounding: str, *operands: Array) -> Array:
    operands = tuple(np.broadcast_arrays(*operands))
    result = np.array(_NEAREST[name](*operands))
    finite = np.logical_and.reduce([np.isfinite(operand) for operand in operands])
    if name == "fma":  # a product that only overflows must not cancel an infinite addend
        x, y, z = operands
        result = np.where(np.isfinite(x) & np.isfinite(y) & np.isinf(z), z, result)
    elif name in ("divf", "sqrt"):
        finite &= operands[-1] != 0 if name == "divf" else operands[0] > 0
    if terms := _as_sum(name, *operands):
        result = _signed_zero(result, *terms, rounding)
    columns = [array[finite].tolist() for array in (result, *operands)]
    result[finite] = [_round_one(name, rounding, *row) for row in zip(*columns, strict=True)]
    return result


def _round_one(name: str, rounding: str, nearest: float, *operands: float) -> float:
    if name == "sqrt":
        excess = Fraction(nearest) ** 2 - Fraction(operands[0])
        negative = False
    else:
        exact = _NEAREST[name](*map(Fraction, operands))
        if exact == 0:
            return nearest
        negative = exact < 0
        try:
            nearest = float(exact)
        except OverflowError:
            inward = rounding in ("zero", "up" if negative else "down")
            return (sys.float_info.max if inward else math.inf) * (-1 if negative else 1)
        excess = Fraction(nearest) - exact
    if rounding == "zero":
        rounding = "up" if negative else "down"
    if rounding == "down" and excess > 0:
        return math.nextafter(nearest, -math.inf)
    if rounding == "up" and excess < 0:
        return math.nextafter(nearest, math.inf)
    return nearest
