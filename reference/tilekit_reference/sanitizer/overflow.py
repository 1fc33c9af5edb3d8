"""Which integer ops can carry an overflow to where it matters, and where one has overflowed."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from ..interpreter.ops import PURE
from ..interpreter.ops.access import ADDRESS_ROLES
from ..interpreter.ops.integer import read
from ..interpreter.plan import Plan
from ..ir import Op, Value
from ..ir.elements import I1, I32, Array
from ..ir.kinds import ACCESSES

_EXACT: dict[str, Any] = {
    "addi": lambda x, y: x + y,
    "subi": lambda x, y: x - y,
    "muli": lambda x, y: x * y,
    "shli": lambda x, y: x * 2.0 ** np.clip(y, 0, 64),
    "negi": lambda x: -x,
    "trunci": lambda x: x,
}
_LEAST_HASH_MULTIPLIER = 1 << 20

Readings = tuple[bool, ...]
"""The ways, signed or not, in all of which an op must overflow for that to count."""


def _mixes_bits(op: Op) -> bool:
    if op.name in ("andi", "ori", "xori"):
        return op.type.element is not I1
    if op.name == "trunci":
        return op.type.element is not I32
    if op.name == "divi":
        return not op.attributes["signed"]
    if op.name == "cmpi":
        return not op.attributes["signed"] and op.attributes["predicate"] in ("eq", "ne")
    return op.name in ("shri", "remi", "itof", "bitcast")


def _is_hash_multiplier(value: Value) -> bool:
    while value.op and value.op.name in ("broadcast", "reshape"):
        value = value.op.operands[0]
    if not value.op or value.op.name != "constant":
        return False
    factor = int(PURE["constant"](value.op)().flat[0])
    return factor % 2 == 1 and abs(factor) >= _LEAST_HASH_MULTIPLIER


def mixing_ops(plan: Plan) -> set[Op]:
    """The ops which show that the wrapping before them was meant, as in a hash."""
    mixing = set(filter(_mixes_bits, plan.ops))
    products = (op for op in plan.ops if op.name == "muli")
    if hashes := {op.results[0] for op in products if any(map(_is_hash_multiplier, op.operands))}:
        accesses = {op.location for op in plan.ops if op.name in ACCESSES}
        comparisons = (op for op in plan.ops if op.name == "cmpi" and op.location not in accesses)
        mixing.update(op for op in comparisons if hashes & plan.flow.influences(op.operands))
    return mixing


def watched_ops(plan: Plan, mixing: set[Op]) -> dict[Op, Readings]:
    """The ops that may overflow into an address, a mask or a branch."""
    accesses = [op for op in plan.ops if op.name in ACCESSES]
    deciding = [value for op in accesses for value in op.named(*ADDRESS_ROLES, "mask")]
    deciding += [v for op in plan.ops if op.name in ("extract", "insert") for v in op.operands[1:]]
    deciding += [block.condition for block in plan.flow.blocks if block.condition]

    def opaque(op: Op) -> bool:
        return op.name in ACCESSES or op in mixing

    reaching = plan.flow.influences(deciding, opaque)
    ops = [op for op in plan.ops if not reaching.isdisjoint(op.results) and not opaque(op)]

    def read_unsigned_by(users: list[Op]) -> set[Value]:
        operands = (v for op in users if not op.attributes["signed"] for v in op.operands)
        # How a comparison's result is read says nothing of the numbers that it compared.
        return plan.flow.influences(operands, lambda op: opaque(op) or op.name in ("exti", "cmpi"))

    # Integers are signless. The op that widens one tells how it was meant. An unsigned comparison
    # only hints at it, since signed numbers are cast for one.
    checks = {op.location for op in accesses}
    unsigned = read_unsigned_by([op for op in ops if op.name == "exti"])
    compared = read_unsigned_by(
        [op for op in ops if op.name in ("cmpi", "mini", "maxi") and op.location not in checks]
    )

    def readings(op: Op) -> Readings:
        if op.results[0] in unsigned or (op.results[0] in compared and op.name == "subi"):
            return (False,)
        return (False, True) if op.results[0] in compared else (True,)

    return {
        op: readings(op)
        for op in ops
        if op.name in _EXACT
        and op.type.element is not I1
        # ct.wrapping_add and its kin compile to the plain ops.
        and not (op.location and "wrapping_" in op.location[0].text)
    }


def overflowed(op: Op, readings: Readings, operands: Sequence[Array]) -> Array | None:
    exact, bits = _EXACT[op.name], 8 * op.type.element.dtype.itemsize
    where: Any = True
    for signed in readings:
        low, high = (-1 << bits - 1, (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
        numbers = [read(operand, signed) for operand in operands]
        if all(low <= exact(*corner) <= high for corner in product(*map(_extremes, numbers))):
            return None
        results = exact(*[tile.astype(np.float64) for tile in numbers])
        where = where & ((results < low) | (results > high))
    return where


def _extremes(tile: Array) -> tuple[int, ...]:
    return (tile.item(),) if tile.size == 1 else (int(tile.min()), int(tile.max()))
