"""How much of a result is rounding noise, found by running the launch with other roundings."""

from collections.abc import Sequence

import numpy as np

from tilekit_reference.interpreter.floats import narrow, widen
from tilekit_reference.interpreter.group import Group
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.ops import expand
from tilekit_reference.ir import Op
from tilekit_reference.ir.elements import Array

# What a GPU approximates, fuses with its neighbour, or adds up in an order of its own.
_INEXACT = frozenset([
    "atan2", "cos", "cosh", "divf", "exp", "exp2", "fma", "fpowf", "fpowi", "log", "log2", "mmaf",
    "mmaf_scaled", "mulf", "reduce", "rsqrt", "scan", "sin", "sinh", "sqrt", "tan", "tanh",
])  # fmt: skip
_APPROXIMATIONS = {"exp": 2.0**-17, "tanh": 2.0**-12}
_FULL_WIDTH_ULPS, _FP8_MMA_ERROR = 2, 2.0**-13
_MARGIN = 4


class Jitter(Observer):
    """Moves each inexact result by about the error that a GPU may make, up or down at random.

    Two runs with opposite `direction` move every element both ways.
    """

    def __init__(self, direction: int) -> None:
        self._direction, self._random = direction, np.random.default_rng(0)

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        if op.name not in _INEXACT or not (element := op.type.element).format:
            return
        if op.regions and not any(step.name in ("addf", "mulf") for step in op.regions[0].ops):
            return
        values = widen(results[0], element)
        error = 2.0**-element.format.mantissa_bits * (_FULL_WIDTH_ULPS if element.bits > 16 else 1)
        if op.attributes.get("rounding") == "approx":
            error = max(error, _APPROXIMATIONS.get(op.name, 0))
        shift = error * np.abs(values) + _error_of_terms(op, operands)
        signs = self._random.integers(0, 2, shift.shape, np.int8) * 2 - 1
        moved = np.where(np.isfinite(shift), values + shift * signs * self._direction, values)
        group.values[op.results[0].slot] = narrow(moved, element)


def _error_of_terms(op: Op, operands: Sequence[Array]) -> Array | float:
    """The error of a sum scales with its terms, however well they cancel."""

    def magnitudes(position: int) -> Array:
        type = op.operands[position].type
        return expand(np.abs(widen(operands[position], type.element)), type.shape)

    assert op.type.element.format
    half_ulp = 2.0 ** -(op.type.element.format.mantissa_bits + 1)
    if op.name == "mmaf":
        is_fp8 = op.operands[0].type.element.bits == 8
        return (_FP8_MMA_ERROR if is_fp8 else half_ulp) * (magnitudes(0) @ magnitudes(1))
    if op.regions and op.regions[0].ops[0].name == "addf":
        axis = op.attributes["axis"] + 1
        return half_ulp * magnitudes(0).sum(axis, keepdims=op.name == "scan")
    return 0.0


def noise(plain: np.ndarray, jittered: Sequence[np.ndarray]) -> np.ndarray:
    """How far each element may be from `plain` through rounding alone."""
    with np.errstate(all="ignore"):
        centre = plain.astype(np.float64)
        spread = np.max([np.abs(other.astype(np.float64) - centre) for other in jittered], axis=0)
        spread = np.nan_to_num(spread, posinf=0)
        # Some elements' random errors cancel by luck.
        return _MARGIN * (spread + np.sqrt(np.mean(spread**2)))
