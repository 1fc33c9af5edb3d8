"""Arithmetic with exactly one rounding, where NumPy has none: fma and the directed modes.

Narrow formats are computed in float64 and rounded to odd, which keeps what a later rounding to
fewer bits needs to know. float64 itself has nothing wider, so it uses rationals.
"""

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ..ir.elements import F32, F64, Array, Element
from .floats import narrow

_NEAREST: dict[str, Callable[..., Any]] = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "fma": lambda x, y, z: x * y + z,
    "sqrt": np.sqrt,
}
_DROPPED_BY_F32, _F32_TIE = (1 << 29) - 1, 1 << 28


def compute(name: str, element: Element, rounding: str, *operands: Array) -> Array:
    """Applies op `name` to widened operands, and returns the result as stored."""
    if element is F64:
        if name == "fma" and rounding == "even":
            return _fma_f64(*operands)
        return _by_rationals(name, rounding, *operands)
    if name == "fma" and rounding == "even" and element is F32:
        return _fma_f32(*operands)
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


def _sum_to_odd(x: Array, y: Array) -> Array:
    total, error = _two_sum(x, y)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def _fma_f32(x: Array, y: Array, z: Array) -> Array:
    total = x.astype(np.float64) * y.astype(np.float64) + z.astype(np.float64)
    result = total.astype(np.float32)
    # Rounding twice goes wrong only on a tie, and ties lie elsewhere among the subnormals.
    doubtful = total.view(np.int64).astype(np.int32) & _DROPPED_BY_F32 == _F32_TIE
    tiny = np.abs(result) <= np.float32(2.0**-126)
    if tiny.any():
        doubtful |= tiny & (total != 0)
    if doubtful.any():
        x, y, z = (v[doubtful].astype(np.float64) for v in np.broadcast_arrays(x, y, z))
        result[doubtful] = _sum_to_odd(x * y, z)
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma_f64(x: Array, y: Array, z: Array) -> Array:
    """Boldo and Melquiond's emulation, which holds away from overflow and underflow."""
    x, y, z = np.broadcast_arrays(x, y, z)
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, carry = _two_sum(z, product)
    result = np.where(error == 0, total, total + _sum_to_odd(carry, error))
    extreme = ~np.isfinite(result) | ((np.abs(product) < 2.0**-900) & (x != 0) & (y != 0))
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
