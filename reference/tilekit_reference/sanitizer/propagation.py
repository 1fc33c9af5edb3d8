"""Which elements of an op's result depend on marked elements of its operands.

A taint has its value's rank and holds, for each element, 0 or a mark. None is a clean taint. Where
marks meet, the highest stays.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..interpreter.ops import PURE, expand
from ..ir import Op
from ..ir.elements import Array
from ..ir.kinds import ELEMENTWISE

Taint = Array | None
CLEAN = np.uint16(0)
_MOVES = ("broadcast", "reshape", "permute", "cat", "extract", "insert")


def worst(*taints: Taint) -> Taint:
    present = [taint for taint in taints if taint is not None]
    return reduce(np.maximum, present) if present else None


def per_block(scalars: Array, op: Op) -> Array:
    return scalars.reshape(-1, *[1] * len(op.type.shape))


class Propagation:
    def __init__(self) -> None:
        self._movers: dict[Op, Callable[..., Array]] = {}

    def __call__(self, op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
        """For an op that does not access memory, and has some tainted operand."""
        if op.name in ELEMENTWISE:
            return _elementwise(op, operands, taints)
        if op.name in _MOVES:
            return self._moved(op, operands, taints)
        if op.name in ("reduce", "scan"):
            return _combined(op, taints)
        if op.name == "mmai":
            return _integer_product(op, operands, taints)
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
        return moved if from_index is None else worst(moved, per_block(from_index, op))


def _surely(condition: Array, taint: Taint) -> Array:
    return condition if taint is None else condition & (taint == 0)


def _elementwise(op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
    if op.name == "select":
        arms = (CLEAN if taint is None else taint for taint in taints[1:])
        return worst(taints[0], np.where(operands[0], *arms))
    taint = worst(*taints)
    # A clean absorbing operand decides the result alone.
    absorbing = {"andi": 2, "ori": 2, "muli": 2, "shli": 1, "shri": 1}.get(op.name, 0)
    for operand, own in zip(operands[:absorbing], taints, strict=False):
        absorbs = (~operand if op.name == "ori" else operand) == 0
        taint = np.where(_surely(absorbs, own), CLEAN, CLEAN if taint is None else taint)
    return taint


def _integer_product(op: Op, operands: Sequence[Array], taints: list[Taint]) -> Taint:
    """Unlike a float, any integer times zero is zero."""
    spoiled = [taints[2]]
    for side, axis in ((0, -1), (1, -2)):
        if (taint := taints[side]) is not None:
            masks = [taint != 0, ~_surely(operands[1 - side] == 0, taints[1 - side])]
            x, y = (
                expand(mask, value.type.shape).astype(np.float32)
                for mask, value in zip(masks[:: 1 - 2 * side], op.operands, strict=False)
            )
            spoiled.append((x @ y > 0) * taint.max(axis, keepdims=True))
    return worst(*spoiled)


def _combined(op: Op, taints: list[Taint]) -> Taint:
    count, axis = len(op.results), op.attributes["axis"] + 1
    taint, captured = worst(*taints[:count]), worst(*taints[count:])
    if taint is not None and op.name == "reduce":
        taint = taint.max(axis)
    elif taint is not None:
        order = (*[slice(None)] * axis, slice(None, None, -1 if op.attributes["reverse"] else 1))
        taint = np.maximum.accumulate(taint[order], axis)[order]
    return worst(taint, None if captured is None else per_block(captured, op))
