"""What the sanitizer works out about a kernel once, before any launch."""

from weakref import WeakKeyDictionary

from ..interpreter.memory.space import Buffer
from ..interpreter.ops.access import locator
from ..interpreter.plan import Plan
from ..ir import Location, Op
from ..ir.effects import parameters_behind
from ..ir.flow import Flow
from ..ir.kinds import ACCESSES, LOADS
from . import overflow
from .sequences import is_atomic


class Analysis:
    def __init__(self, plan: Plan) -> None:
        self.locators = {op: locator(op) for op in plan.ops if op.name in ACCESSES}
        plain = parameters_behind(plan.flow, (op for op in self.locators if not is_atomic(op)))
        pointers = (i for i, value in enumerate(plan.parameters) if value.type.element.pointee)
        self._is_plain = [position in plain for position in pointers]
        self.mixing = overflow.mixing_ops(plan)
        self.watched = overflow.watched_ops(plan, self.mixing)
        loads = [op for op in self.locators if op.name in LOADS]
        # A gather's own bounds check is a comparison made at its place in the source.
        comparisons = {op.location for op in plan.ops if op.name == "cmpi"}
        self.checked_gathers = {
            op for op in loads if op.named("mask") and op.location in comparisons
        }
        self.remarks = _hoisted_loads(plan.flow)
        """What to add to any finding about the op at a location."""

    def accessed_plainly(self, buffers: list[Buffer]) -> list[Buffer]:
        """Those of a launch's buffers that not only atomics touch. With a list, any may be."""
        if any(buffer.is_table for buffer in buffers):
            return buffers
        return [b for b, is_plain in zip(buffers, self._is_plain, strict=True) if is_plain]


_ANALYSES: WeakKeyDictionary[Plan, Analysis] = WeakKeyDictionary()


def analyse(plan: Plan) -> Analysis:
    return _ANALYSES.get(plan) or _ANALYSES.setdefault(plan, Analysis(plan))


def _hoisted_loads(flow: Flow) -> dict[Location, str]:
    """A helper with an early return is inlined as a loop of one trip, out of which loads move."""
    targets = {edge.target for block in flow.blocks for edge in block.edges}
    helpers = [
        (latch.source.location, head.number, latch.number)
        for head, latch in flow.loops
        if latch.condition is None
        if latch not in targets and latch.source and len(latch.source.location) > 1
    ]
    remarks = {}
    for helper, head, latch in helpers:
        sources = (block.source for block in flow.blocks[head:latch] if block.source)
        guards = [line for op in sources if (line := _line_in(helper, op))]
        for block in flow.blocks[:head]:
            if any(other == helper and a <= block.number < b for other, a, b in helpers):
                continue
            for op in (op for op in block.ops if op.name in LOADS):
                if passed := [line for line in guards if line < _line_in(helper, op)]:
                    remarks[op.location] = (
                        "cuTile's front end hoisted this load above the early `return` under line"
                        f" {min(passed)} of {helper[0].function}, so it runs even when the helper"
                        " returns first, on a GPU too. Turn that test round, and put the load"
                        " inside its `if`; an `else` does not help"
                    )
    return remarks


def _line_in(helper: Location, op: Op) -> int:
    """The line of one call of a helper that an op comes from, or 0."""
    own = op.location[-len(helper) :]
    same = own[1:] == helper[1:] and own[0].function == helper[0].function
    return own[0].line if same else 0
