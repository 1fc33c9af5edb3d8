"""Follows suspect elements from the op that made them.

A taint has its value's rank and holds, for each element, 0 or the number of an Origin. None is a
clean taint. Overflows get the low numbers, so that a maximum keeps the graver suspicion.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..interpreter.ops import PURE, expand
from ..interpreter.ops.shape import part_counts
from ..interpreter.plan import Plan
from ..ir import Op
from ..ir.elements import Array, unsigned
from ..ir.kinds import ELEMENTWISE
from . import overflow

Taint = Array | None
GRAVE = 1 << 15
"""Origins from here up are wrong wherever they have an effect, not only in an address."""
_MOVES = ("broadcast", "reshape", "permute", "cat", "extract", "insert")


class Origin(NamedTuple):
    kind: str
    what: str
    op: Op


def worst(*taints: Taint) -> Taint:
    present = [taint for taint in taints if taint is not None]
    return reduce(np.maximum, present) if present else None


class Taints:
    def __init__(self, plan: Plan) -> None:
        self.origins: dict[int, Origin] = {}
        self._numbers: dict[Origin, int] = {}
        self._watched = overflow.watched_ops(plan)
        self._movers: dict[Op, Any] = {}

    def mark(self, where: Array | None, kind: str, what: str, op: Op) -> Taint:
        if where is None or not where.any():
            return None
        origin = Origin(kind, what, op)
        if origin not in self._numbers:
            number = min(len(self._numbers) + 1, GRAVE - 1) + GRAVE * (kind != "overflow")
            self._numbers[origin], self.origins[number] = number, origin
        return where * np.uint16(self._numbers[origin])

    def of_result(self, op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
        """For an op that does not access memory. All of its results get the same taint."""
        inherited = None
        if any(taint is not None for taint in taints):
            inherited = self._inherited(op, operands, taints)
            if inherited is not None and not inherited.any():
                inherited = None
        return worst(inherited, self._own(op, operands))

    def _own(self, op: Op, operands: Sequence[Array]) -> Taint:
        if op in self._watched:
            where = overflow.overflowed(op, self._watched[op], operands)
            return self.mark(where, "overflow", f"{op.type.element} arithmetic that overflowed", op)
        if op.name in ("divi", "remi"):
            x, y = operands
            zero = self.mark(y == 0, "undefined-value", "an integer division by zero", op)
            if op.name == "remi" or not op.attributes["signed"] or not (y == -1).any():
                return zero
            too_large = (y == -1) & (x == np.iinfo(x.dtype).min)
            return worst(zero, self.mark(too_large, "undefined-value", "INT_MIN // -1", op))
        if op.name == "assume":
            return self._broken_assumption(op, operands[0])
        if op.name in ("extract", "insert"):
            return self._missing_part(op, operands)
        return None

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
        where = _per_block(reduce(np.logical_or, outside), op) if outside else None
        return self.mark(where, "out-of-bounds", what, op)

    def _inherited(self, op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
        if op.name in ELEMENTWISE:
            return _elementwise(op, operands, taints)
        if op.name in _MOVES:
            return self._moved(op, operands, taints)
        if op.name in ("reduce", "scan"):
            return _combined(op, taints)
        if op.name.startswith("mma"):
            # An element of x spoils a row of the product, and one of y a column.
            axes: dict[str, Any] = {"x": -1, "x_scale": -1, "y": -2, "y_scale": -2, "acc": ()}
            pairs = zip(op.roles, taints, strict=True)
            return worst(*(t.max(axes[role], keepdims=True) for role, t in pairs if t is not None))
        if op.name in ("pack", "unpack") and (taint := taints[0]) is not None:
            taint, size = expand(taint, op.operands[0].type.shape), op.type.size
            if size >= taint.shape[1]:
                return taint.repeat(size // taint.shape[1], axis=1)
            return taint.reshape(len(taint), size, -1).max(axis=2)
        return worst(*taints)

    def _moved(self, op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
        if op not in self._movers:
            self._movers[op] = PURE[op.name](op)
        tiles = 2 if op.name in ("cat", "insert") else 1
        clean = np.zeros((1,) * operands[0].ndim, np.uint16)
        moved = self._movers[op](
            *(clean if taint is None else taint for taint in taints[:tiles]), *operands[tiles:]
        )
        from_index = worst(*taints[tiles:])
        if from_index is None:
            return moved
        # An overflowed index makes the part wrong wherever it goes.
        for number in np.unique(from_index[(from_index > 0) & (from_index < GRAVE)]).tolist():
            self.origins[number + GRAVE] = self.origins[number]
        return worst(moved, _per_block(np.where(from_index, from_index | GRAVE, 0), op))


def _per_block(scalars: Array, op: Op) -> Array:
    return scalars.reshape(-1, *[1] * len(op.type.shape))


def _elementwise(op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
    clean = np.uint16(0)
    if op.name == "select":
        arms = (clean if taint is None else taint for taint in taints[1:])
        return worst(taints[0], np.where(operands[0], *arms))
    taint = worst(*taints)
    assert taint is not None
    if op.name in ("andi", "ori", "muli"):  # a clean absorbing operand decides the result alone
        for operand, own in zip(operands, taints, strict=True):
            absorbs = (~operand if op.name == "ori" else operand) == 0
            taint = np.where(absorbs if own is None else absorbs & (own == 0), clean, taint)
    return np.where(taint < GRAVE, clean, taint) if overflow.mixes_bits(op) else taint


def _combined(op: Op, taints: list[Taint]) -> Taint:
    count, axis = len(op.results), op.attributes["axis"] + 1
    taint, captured = worst(*taints[:count]), worst(*taints[count:])
    if taint is not None and op.name == "reduce":
        taint = taint.max(axis)
    elif taint is not None:
        order = (*[slice(None)] * axis, slice(None, None, -1 if op.attributes["reverse"] else 1))
        taint = np.maximum.accumulate(taint[order], axis)[order]
    return worst(taint, None if captured is None else _per_block(captured, op))
