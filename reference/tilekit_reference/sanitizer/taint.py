"""Marks suspect elements at the op that made them, and says what clears or hardens a mark.

A mark is the number of an Origin, under flags. The flags are in order of weight, so that a maximum
keeps the graver suspicion.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..interpreter.ops.shape import part_counts
from ..ir import Op
from ..ir.elements import I1, Array, unsigned
from . import overflow
from .analysis import Analysis
from .findings import Reporter
from .propagation import CLEAN, Propagation, Taint, per_block, worst

GRAVE = 1 << 15
"""The element is wrong wherever it has an effect. A mere overflow may be stored."""
_UNWAIVED = 1 << 14
_NO_CEILING, _NO_FLOOR = 1 << 13, 1 << 12
UNBOUNDED = _NO_CEILING | _NO_FLOOR
"""Clipping takes these away. What is left is undefined, and safe to load from."""
_NUMBER = (1 << 12) - 1


class Origin(NamedTuple):
    kind: str
    what: str
    op: Op


def hardened(taint: Array) -> Array:
    """The taint of what was picked by a suspect index: anything at all, wherever it goes."""
    return np.where(taint, taint | (GRAVE | UNBOUNDED), CLEAN)


class Taints:
    def __init__(self, analysis: Analysis, report: Reporter) -> None:
        self._analysis, self._report, self._propagate = analysis, report, Propagation()
        self._origins: dict[int, Origin] = {}
        self._marks: dict[Origin, np.uint16] = {}
        self._below_zero: list[int] = []
        """The origins that are unsigned subtractions."""

    def origin(self, mark: int) -> Origin:
        return self._origins[mark & _NUMBER]

    def mark(self, where: Array | None, kind: str, what: str, op: Op) -> Taint:
        if where is None or not where.any():
            return None
        if (origin := Origin(kind, what, op)) not in self._marks:
            number = min(len(self._marks) + 1, _NUMBER)
            flags = GRAVE * (kind != "overflow") | UNBOUNDED
            flags |= _UNWAIVED * (not self._report.waives(kind, op.location))
            self._marks[origin], self._origins[number] = np.uint16(number | flags), origin
            if op.name == "subi" and self._analysis.watched[op] == (False,):
                self._below_zero.append(number)
        return where * self._marks[origin]

    def of_result(self, op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
        """For an op that does not access memory. All of its results get the same taint."""
        own = self._own(op, operands)
        if all(taint is None for taint in taints):
            return own
        if op.name in ("extract", "insert"):
            tiles = 1 + (op.name == "insert")
            taints[tiles:] = [t if t is None else hardened(t) for t in taints[tiles:]]
        if self._below_zero and op.name in ("addi", "cmpi"):
            own = self._as_negative_numbers(op, operands, taints, own)
        inherited = self._propagate(op, operands, taints)
        if inherited is not None:
            if op in self._analysis.mixing:
                inherited = np.where(inherited < GRAVE, CLEAN, inherited)
            inherited = _clipped(op, taints, inherited) if inherited.any() else None
        return worst(inherited, own)

    def _as_negative_numbers(
        self, op: Op, operands: Sequence[Array], taints: list[Taint], own: Taint
    ) -> Taint:
        """An unsigned `i - 1` is harmless in a range check, or once added back above zero."""
        x, y = map(unsigned, operands)
        for side in (0, 1) if op.name == "addi" else () if op.attributes["signed"] else (0,):
            if (taint := taints[side]) is not None:
                negative = (taint < GRAVE) & np.isin(taint & _NUMBER, self._below_zero)
                mended = negative & (x + y < x if op.name == "addi" else x >= y)
                taints[side] = np.where(mended, CLEAN, taint)
                own = own if own is None else np.where(mended, CLEAN, own)
        return own

    def _own(self, op: Op, operands: Sequence[Array]) -> Taint:
        taint = None
        if readings := self._analysis.watched.get(op):
            where = overflow.overflowed(op, readings, operands)
            taint = self.mark(
                where, "overflow", f"{op.type.element} arithmetic that overflowed", op
            )
        if op.name in ("shli", "shri") and op.type.element is not I1:
            bits = op.type.element.bits
            if (too_far := unsigned(operands[1]) >= bits).any():
                what = f"a shift of an {op.type.element} by a count outside 0 to {bits - 1}"
                return worst(
                    taint, self.mark(too_far & (operands[0] != 0), "undefined-value", what, op)
                )
        elif op.name in ("divi", "remi"):
            x, y = operands
            zero = self.mark(y == 0, "undefined-value", "an integer division by zero", op)
            if op.name == "remi" or not op.attributes["signed"] or not (y == -1).any():
                return zero
            too_large = (y == -1) & (x == np.iinfo(x.dtype).min)
            return worst(zero, self.mark(too_large, "undefined-value", "INT_MIN // -1", op))
        elif op.name == "assume":
            return self._broken_assumption(op, operands[0])
        elif op.name in ("extract", "insert"):
            return self._missing_part(op, operands)
        return taint

    def _broken_assumption(self, op: Op, tile: Array) -> Taint:
        predicate = op.attributes["predicate"]
        if op.type.element.pointee:  # the compiler derived it; made-up addresses satisfy it
            return None
        if divisor := predicate.get("divisor"):
            what = f"a value that breaks assume_divisible_by(..., {divisor})"
            return self.mark(tile.astype(np.int64) % divisor != 0, "assumption", what, op)
        if "low" in predicate:
            what = "a slice that stops before it starts"
            return self.mark(tile < predicate["low"], "out-of-bounds", what, op)
        return None

    def _missing_part(self, op: Op, operands: Sequence[Array]) -> Taint:
        tiles = 1 if op.name == "extract" else 2
        whole, part = op.operands[tiles - 1].type, op.type if tiles == 1 else op.operands[0].type
        counts = part_counts(whole, part)
        outside = [unsigned(i) >= n for i, n in zip(operands[tiles:], counts, strict=True)]
        what = (
            f"an {op.name} outside its tile, which has {tuple(counts)} parts of shape {part.shape}"
            " (the index counts parts, not elements)"
        )
        where = per_block(reduce(np.logical_or, outside), op) if outside else None
        return self.mark(where, "out-of-bounds", what, op)


def _clipped(op: Op, taints: list[Taint], taint: Array) -> Array:
    """Notes the ends of a suspect value's range that an op with a clean operand has closed."""
    if op.name in ("cmpi", "cmpf"):
        return taint & (0xFFFF ^ UNBOUNDED)
    if op.name == "maxi":
        closed = _NO_FLOOR
    elif op.name == "mini":
        closed = _NO_CEILING if op.attributes["signed"] else UNBOUNDED
    elif op.name in ("andi", "remi"):
        closed = UNBOUNDED
    else:
        return taint
    limits = taints[1:] if op.name == "remi" else taints
    has_limit = reduce(np.logical_or, [True if t is None else t == 0 for t in limits])
    return np.where(has_limit, taint & (0xFFFF ^ closed), taint)
