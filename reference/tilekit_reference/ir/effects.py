"""What a kernel may do to its arguments."""

from collections.abc import Iterable
from typing import NamedTuple

from .flow import Flow
from .kinds import ATOMICS, LOADS, WRITES
from .nodes import Function, Op, TensorView, Tile, TileView, Value


class Effects(NamedTuple):
    written: frozenset[int]
    """Positions of the pointer parameters that some store or atomic may write through."""
    read: frozenset[int]
    """Those whose old values some load or atomic may see."""

    @classmethod
    def of(cls, function: Function) -> "Effects":
        flow, ops = Flow(function), list(function.body.walk())
        kinds = ([op for op in ops if op.name in names] for names in (WRITES, LOADS + ATOMICS))
        return cls(*(parameters_behind(flow, accesses) for accesses in kinds))


def parameters_behind(flow: Flow, accesses: Iterable[Op]) -> frozenset[int]:
    pending = list(map(_target, accesses))
    reached: set[Value] = set()
    while pending:
        if (value := pending.pop()) in reached:
            continue
        reached.add(value)
        if value.op and value.op.name == "int_to_ptr":  # an element of a list, read from its table
            row = flow.influences(value.op.operands, lambda op: op.name in LOADS)
            pending += [_target(v.op) for v in row if v.op and v.op.name in LOADS]
        else:
            pending += filter(_addresses_memory, flow.sources(value))
    return frozenset(i for i, value in enumerate(flow.function.body.arguments) if value in reached)


def _target(access: Op) -> Value:
    return access.named("view", "base")[0]


def _addresses_memory(value: Value) -> bool:
    if isinstance(value.type, Tile):
        return value.type.element.pointee is not None
    return isinstance(value.type, TensorView | TileView)
