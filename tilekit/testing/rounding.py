"""How much of a result is rounding noise, found by running the launch with other roundings."""

from collections.abc import Sequence

import numpy as np

from tilekit_reference.interpreter.floats import narrow, widen
from tilekit_reference.interpreter.group import Group, Launch
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.ops import expand
from tilekit_reference.interpreter.plan import Plan
from tilekit_reference.ir import Op
from tilekit_reference.ir.elements import Array

# What a GPU approximates, fuses with its neighbour, or adds up in an order of its own.
_INEXACT = frozenset([
    "atan2", "cos", "cosh", "divf", "exp", "exp2", "fma", "fpowf", "fpowi", "log", "log2", "mmaf",
    "mmaf_scaled", "mulf", "reduce", "rsqrt", "scan", "sin", "sinh", "sqrt", "tan", "tanh",
])  # fmt: skip
_ROUNDED = frozenset(["addf", "subf", "ftof", "itof"])
"""These round the same way on both backends."""
_FLOAT32_BITS = 23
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
        if not _is_inexact(op, _INEXACT) or not (element := op.type.element).format:
            return
        values = widen(results[0], element)
        error = 2.0**-element.format.mantissa_bits * (_FULL_WIDTH_ULPS if element.bits > 16 else 1)
        if op.attributes.get("rounding") == "approx":
            error = max(error, _APPROXIMATIONS.get(op.name, 0))
        shift = error * np.abs(values) + _error_of_terms(op, operands, element.format.mantissa_bits)
        signs = self._random.integers(0, 2, shift.shape, np.int8) * 2 - 1
        moved = np.where(np.isfinite(shift), values + shift * signs * self._direction, values)
        group.values[op.results[0].slot] = narrow(moved, element)


class FairRounding(Observer):
    """Moves each result at random by the rounding error that a right kernel may have there.

    Arithmetic may be as narrow as the operands, whose mantissas have `bits` bits. Sums, and values
    that are narrowed only to be widened again, get no more error than float32 has. Nothing is
    expected to be right to more than `most_bits`.
    """

    def __init__(self, bits: int, most_bits: int, random: np.random.Generator) -> None:
        self._bits, self._most_bits, self._random = bits, most_bits, random

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        edges = (edge for block in plan.flow.blocks for edge in block.edges)
        self._used = {value for op in plan.ops if op.name != "ftof" for value in op.operands}
        self._used |= {value for edge in edges for value in edge.arguments}
        self._summed = {
            value
            for head, latch in plan.flow.loops
            for block in plan.flow.blocks[head.number : latch.number + 1]
            for edge in block.edges
            for value in (edge.arguments if edge.target in (head, latch) else ())
        }

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        if not _is_inexact(op, _INEXACT | _ROUNDED) or not (format := op.type.element.format):
            return
        values, bits = widen(results[0], op.type.element), format.mantissa_bits
        wide = min(max(bits, self._bits, _FLOAT32_BITS), self._most_bits)
        error = 2.0**-wide * (1 if op.name in _ROUNDED else _FULL_WIDTH_ULPS)
        if op.attributes.get("rounding") == "approx":
            error = max(error, _APPROXIMATIONS.get(op.name, 0))
        shift = error * np.abs(values) + _error_of_terms(op, operands, wide)
        if self._bits <= bits < _FLOAT32_BITS and self._is_needed(op):
            # What overflowed, as a sigmoid's exponential may, could as well have been the largest.
            largest = 2.0**format.bias * (2 - 2.0**-bits)
            values = np.clip(values, -largest, largest)
            shift = np.nan_to_num(shift, nan=0, posinf=0)
            steps = spacing(values, bits, 1 - format.bias) * (np.abs(values) < largest)
            shift = shift + steps * self._random.integers(0, 2, shift.shape, np.int8)
        signs = self._random.integers(0, 2, shift.shape, np.int8) * 2 - 1
        moved = np.where(np.isfinite(shift), values + shift * signs, values)
        group.values[op.results[0].slot] = narrow(moved.astype(values.dtype), op.type.element)

    def _is_needed(self, op: Op) -> bool:
        result = op.results[0]
        return result not in self._summed and (op.name != "ftof" or result in self._used)


def spacing(values: Array, bits: int, least_exponent: int) -> Array:
    """The distance from each value to the next float that has so many bits of mantissa."""
    exponents = np.where(values == 0, least_exponent, np.frexp(values)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponents, least_exponent) - bits)


def _is_inexact(op: Op, names: frozenset[str]) -> bool:
    steps = op.regions[0].ops if op.regions else None
    return op.name in names and (not steps or any(s.name in ("addf", "mulf") for s in steps))


def _error_of_terms(op: Op, operands: Sequence[Array], bits: int) -> Array | float:
    """The error of a sum scales with its terms, however well they cancel."""

    def magnitudes(position: int) -> Array:
        type = op.operands[position].type
        return expand(np.abs(widen(operands[position], type.element)), type.shape)

    half_ulp = 2.0 ** -(bits + 1)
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
