"""Floating-point arithmetic: widen, compute, round once."""

from functools import partial

import numpy as np

from ...ir import Op
from ...ir.elements import F32, F64, Array, unsigned
from .. import exact
from ..floats import DIRECTED, SMALLEST_NORMAL_F32, flush, narrow, quieted, widen
from .integer import COMPARISONS
from .table import Execute, pure

_SCALED_OPERANDS = {"mulf": (0,), "divf": (0,), "fma": (0, 2)}
"""The operands to double, to double an op's result."""
_FUNCTIONS: dict[str, Execute] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "remf": np.fmod,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "absf": np.abs,
    "negf": np.negative,
    "ceil": np.ceil,
    "floor": np.floor,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "atan2": np.arctan2,
    "fpowf": lambda x, y: np.power(quieted(x), quieted(y)),
}


def _flushing(op: Op, function: Execute) -> Execute:
    if not op.attributes.get("ftz"):
        return function
    if op.name not in _SCALED_OPERANDS:
        return lambda *tiles: flush(function(*map(flush, tiles)))

    def flushed(*tiles: Array) -> Array:
        operands = list(map(flush, tiles))
        result = flush(function(*operands))
        if (borderline := np.abs(result) == SMALLEST_NORMAL_F32).any():
            # The hardware also flushes what only the subnormals' coarser steps round up to normal.
            for position in _SCALED_OPERANDS[op.name]:
                operands[position] = operands[position] * 2
            short = np.abs(function(*operands)) < 2 * SMALLEST_NORMAL_F32
            result = np.where(borderline & short, result * 0, result)
        return result

    return flushed


def _rounded_once(op: Op, function: Execute) -> Execute:
    element = op.type.element
    if element is F32 or element is F64:
        return _flushing(op, function)
    return lambda *tiles: narrow(function(*[widen(tile, element) for tile in tiles]), element)


@pure("fma", *_FUNCTIONS)
def _arithmetic(op: Op) -> Execute:
    element, rounding = op.type.element, op.attributes.get("rounding", "even")
    if op.name == "divf" and rounding == "approx":  # times a reciprocal, which is flushed
        return _rounded_once(op, lambda x, y: np.where(np.abs(y) > 2.0**126, x * (0 / y), x / y))
    if op.name != "fma" and rounding not in DIRECTED:
        return _rounded_once(op, _FUNCTIONS[op.name])
    compute = partial(exact.compute, op.name, element, rounding)
    return _flushing(op, lambda *tiles: compute(*[widen(tile, element) for tile in tiles]))


def extremum(op: Op) -> np.ufunc:
    """The ufunc that treats NaN as this maxf or minf does."""
    if op.attributes["propagate_nan"]:
        return np.maximum if op.name == "maxf" else np.minimum
    return np.fmax if op.name == "maxf" else np.fmin


@pure("maxf", "minf")
def _extremum(op: Op) -> Execute:
    choose = extremum(op)
    merge_signs = np.bitwise_and if op.name == "maxf" else np.bitwise_or

    def with_ordered_zeros(x: Array, y: Array) -> Array:
        chosen, equal = choose(x, y), x == y
        if np.isnan(chosen).any():
            chosen = choose(quieted(x), quieted(y))
        if not equal.any():
            return chosen
        return np.where(equal, merge_signs(unsigned(x), unsigned(y)).view(x.dtype), chosen)

    return _rounded_once(op, with_ordered_zeros)


@pure("fpowi")
def _integer_power(op: Op) -> Execute:
    element = op.type.element

    def power(base: Array, exponent: Array) -> Array:
        # As on the GPU, a negative power is the reciprocal of a positive one, which may overflow.
        wide = quieted(widen(base, element))
        positive = np.power(wide, np.abs(exponent.astype(np.float64))).astype(wide.dtype)
        return narrow(np.where(exponent < 0, 1 / positive, positive), element)

    return power


@pure("cmpf")
def _compare(op: Op) -> Execute:
    element, predicate = op.operands[0].type.element, op.attributes["predicate"]
    compare, ordered = COMPARISONS[predicate], op.attributes["ordered"]

    def compare_floats(x: Array, y: Array) -> Array:
        x, y = widen(x, element), widen(y, element)
        if ordered == (predicate != "ne"):  # NumPy's own treatment of NaN
            return compare(x, y)
        return np.where(np.isnan(x) | np.isnan(y), not ordered, compare(x, y))

    return compare_floats
