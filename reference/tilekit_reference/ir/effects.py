"""What a kernel may do to its arguments."""

from collections.abc import Iterable

from .flow import Flow
from .kinds import ATOMICS, LOADS, WRITES
from .nodes import Function, Op, TensorView, Tile, TileView, Value


def written_parameters(function: Function) -> frozenset[int]:
    """Positions of the pointers that some store or atomic may write through."""
    return parameters_behind(function, [op for op in function.body.walk() if op.name in WRITES])


def read_parameters(function: Function) -> frozenset[int]:
    """Positions of the pointers whose old values some load or atomic may see."""
    reads = [op for op in function.body.walk() if op.name in LOADS + ATOMICS]
    return parameters_behind(function, reads)


def parameters_behind(function: Function, accesses: Iterable[Op]) -> frozenset[int]:
    flow, pending = Flow(function), list(map(_target, accesses))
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
    return frozenset(i for i, value in enumerate(function.body.arguments) if value in reached)


def _target(access: Op) -> Value:
    return access.named("view", "base")[0]


def _addresses_memory(value: Value) -> bool:
    if isinstance(value.type, Tile):
        return value.type.element.pointee is not None
    return isinstance(value.type, TensorView | TileView)
