"""Which loops may wait for other blocks, and what decides whether they go on."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ir import Op, Value
from ..ir.flow import BasicBlock, Flow
from ..ir.kinds import ACCESSES
from .ops.access import ADDRESS_ROLES


class Watch(NamedTuple):
    """How the scheduler watches the rounds of one loop."""

    state: tuple[int, ...]
    """The slots that decide, with memory, all that the block does until it leaves every loop."""
    polls: bool
    """Whether it reads what another block may be about to write."""
    rereads: bool
    """Whether it polls the same elements in every round, as a wait does and a search does not."""


def watches(flow: Flow, live: dict[BasicBlock, set[Value]]) -> Iterator[tuple[BasicBlock, Watch]]:
    """For the last basic block of each loop that is worth watching."""

    def accesses(head: BasicBlock, latch: BasicBlock) -> list[Op]:
        blocks = flow.blocks[head.number : latch.number]
        return [op for block in blocks for op in block.ops if op.name in ACCESSES]

    def conditions(head: BasicBlock, latch: BasicBlock) -> list[Value]:
        return [b.condition for b in flow.blocks[head.number : latch.number + 1] if b.condition]

    for head, latch in flow.loops:
        deciding, is_counted = flow.influences(conditions(head, latch)), latch.condition is not None
        polled = [op for op in accesses(head, latch) if deciding.intersection(op.results)]
        if is_counted:  # it ends by itself, so only a deliberate look at other blocks counts
            polled = [op for op in accesses(head, latch) if _synchronizes(op)]
        varying = set(head.parameters)
        fixed = [
            op for op in polled if varying.isdisjoint(flow.influences(op.named(*ADDRESS_ROLES)))
        ]
        if is_counted and not (
            polled := fixed or [op for op in polled if deciding.intersection(op.results)]
        ):
            continue
        around = (loop for loop in flow.loops if loop[0].number <= head.number <= loop[1].number)
        outermost = min(around, key=lambda loop: loop[0].number)
        operands = [value for op in accesses(*outermost) for value in op.operands]
        state = flow.influences([*conditions(*outermost), *operands]) & live[head]
        for op in accesses(*outermost) if polled else ():
            op.attributes["polling"] = True
        yield latch, Watch(tuple(sorted(value.slot for value in state)), bool(polled), bool(fixed))


def _synchronizes(access: Op) -> bool:
    return access.attributes.get("order", "weak") != "weak" and not access.attributes["unread"]
