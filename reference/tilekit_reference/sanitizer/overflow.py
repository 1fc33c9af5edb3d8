"""Which integer ops can carry an overflow into an address, and where one has overflowed."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from ..interpreter.ops.access import ADDRESS_ROLES
from ..interpreter.ops.integer import read
from ..interpreter.plan import Plan
from ..ir import Op
from ..ir.elements import I1, I32, UNSIGNED, Array
from ..ir.kinds import ACCESSES

_EXACT: dict[str, Any] = {
    "addi": lambda x, y: x + y,
    "subi": lambda x, y: x - y,
    "muli": lambda x, y: x * y,
    "shli": lambda x, y: x * 2.0 ** np.clip(y, 0, 64),
    "negi": lambda x: -x,
    "trunci": lambda x: x,
}


def mixes_bits(op: Op) -> bool:
    """Whether an op shows that the wrapping before it was meant, as in a hash."""
    if op.name in ("andi", "ori", "xori"):
        return op.type.element is not I1
    if op.name == "trunci":
        return op.type.element is not I32
    if op.name == "divi":
        return not op.attributes["signed"]
    return op.name in ("shri", "remi", "itof", "bitcast")


def watched_ops(plan: Plan) -> dict[Op, bool]:
    """The ops that may overflow into an address, and whether each is signed."""
    indices = [v for op in plan.ops if op.name in ACCESSES for v in op.named(*ADDRESS_ROLES)]
    indices += [v for op in plan.ops if op.name in ("extract", "insert") for v in op.operands[1:]]

    def opaque(op: Op) -> bool:
        return op.name in ACCESSES or mixes_bits(op)

    reaching = plan.flow.influences(indices, opaque)
    ops = [op for op in plan.ops if not reaching.isdisjoint(op.results) and not opaque(op)]
    # Integers are signless; only the op that widens one tells how it was meant.
    widened = (op.operands[0] for op in ops if op.name == "exti" and not op.attributes["signed"])
    unsigned = plan.flow.influences(widened, lambda op: opaque(op) or op.name == "exti")
    return {
        op: op.results[0] not in unsigned
        for op in ops
        if op.name in _EXACT
        and op.type.element is not I1
        # ct.wrapping_add and its kin compile to the plain ops.
        and not (op.location and "wrapping_" in op.location[0].text)
    }


def overflowed(op: Op, signed: bool, operands: Sequence[Array]) -> Array | None:
    dtype, exact = op.type.element.dtype, _EXACT[op.name]
    limits = np.iinfo(dtype if signed else UNSIGNED[dtype.itemsize])
    numbers = [read(operand, signed) for operand in operands]
    corners = product(*[(int(tile.min()), int(tile.max())) for tile in numbers])
    if all(limits.min <= exact(*corner) <= limits.max for corner in corners):
        return None
    results = exact(*[tile.astype(np.float64) for tile in numbers])
    return (results < limits.min) | (results > limits.max)
