"""Integer arithmetic and comparisons, pointer offsets and select."""

from typing import Any

import numpy as np

from ...ir import Op
from ...ir.elements import I1, I64, Array, unsigned
from .table import Execute, pure

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
UFUNCS: dict[str, Any] = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "negi": np.negative,
    "absi": np.abs,
    "maxi": np.maximum,
    "mini": np.minimum,
    "shli": np.left_shift,
    "shri": np.right_shift,
    "remi": np.fmod,
}


def read(tile: Array, signed: bool) -> Array:
    """The numbers that a signless tile stands for. A signed i1 is 0 or -1."""
    if tile.dtype == np.bool_:
        return -tile.view(np.int8) if signed else tile.view(np.uint8)
    return tile if signed else unsigned(tile)


def _interpreted(op: Op, function: Execute) -> Execute:
    signed, dtype = op.attributes.get("signed", True), op.type.element.dtype
    if op.type.element is I1:
        return lambda *tiles: function(*(read(tile, signed) for tile in tiles)) & 1 != 0
    if signed:
        return function
    return lambda x, y: function(unsigned(x), unsigned(y)).view(dtype)


@pure(*UFUNCS)
def _ufunc(op: Op) -> Execute:
    if op.name in ("andi", "ori", "xori"):
        return UFUNCS[op.name]
    if op.name in ("shli", "shri") and op.type.element is I64:
        # The hardware reads only the low 32 bits of a shift count.
        return _interpreted(op, lambda x, count: UFUNCS[op.name](x, count & 0xFFFFFFFF))
    return _interpreted(op, UFUNCS[op.name])


@pure("divi")
def _divide(op: Op) -> Execute:
    def ceiling(x: Array, y: Array) -> Array:
        quotient, remainder = np.divmod(x, y)
        return quotient + (remainder != 0)

    def toward_zero(x: Array, y: Array) -> Array:
        return (x - np.fmod(x, y)) // y

    rounding = op.attributes["rounding"]
    if rounding == "down" or (rounding == "zero" and not op.attributes["signed"]):
        return _interpreted(op, np.floor_divide)
    return _interpreted(op, ceiling if rounding == "up" else toward_zero)


@pure("cmpi")
def _compare(op: Op) -> Execute:
    compare, signed = COMPARISONS[op.attributes["predicate"]], op.attributes["signed"]
    if signed and op.operands[0].type.element is not I1:
        return compare
    return lambda x, y: compare(read(x, signed), read(y, signed))


@pure("offset")
def _offset(op: Op) -> Execute:
    assert op.type.element.pointee is not None
    itemsize = np.int64(op.type.element.pointee.dtype.itemsize)
    return lambda pointer, offset: pointer + offset * itemsize


@pure("select")
def _select(op: Op) -> Execute:
    def select(condition: Array, x: Array, y: Array) -> Array:
        if condition.size == 1:
            return x if condition.item() else y
        return np.where(condition, x, y)

    return select
