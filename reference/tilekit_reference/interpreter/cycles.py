"""Notices that waiting blocks go in circles, even while they count their tries in memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Op, Value
from ..ir.elements import Array
from ..ir.flow import Flow
from ..ir.kinds import ACCESSES, WRITES
from .group import Group
from .memory.space import Buffer
from .observer import Observer
from .ops.access import ADDRESS_ROLES, locator

_MOST_ELEMENTS = 1 << 16


class Cycle:
    """Brent's method: it notices a repeated state of any period, and remembers one."""

    def __init__(self, state: Any) -> None:
        self.saved, self.steps = state, 0

    def repeats(self, state: Any) -> bool:
        if state == self.saved:
            return True
        self.steps += 1
        if not self.steps & self.steps - 1:
            self.saved = state
        return False


class Probe(Observer):
    """Learns which values and elements steer the blocks, and looks for a cycle of those alone."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._room = flow, _MOST_ELEMENTS
        self._touched: dict[Op, set[tuple[Buffer, int]]] = defaultdict(set)
        self._cycle: Cycle | None = None
        """None while what steers has to be worked out again."""

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if op.name not in ACCESSES or self._room < 0:
            return
        if op not in self._touched:  # its mask steers, even while it touches nothing
            self._cycle = None
        footprint, known = locator(op)(group.launch.memory, operands), self._touched[op]
        for touch in footprint.touches():
            offsets = np.unique(touch.select((len(group.blocks), *footprint.shape))[0])
            if new := {(touch.buffer, offset) for offset in offsets.tolist()} - known:
                known |= new
                self._room, self._cycle = self._room - len(new), None

    def repeats(self, waiting: Sequence[tuple[Group, Sequence[int]]]) -> bool:
        """Takes each waiting group, with the slots that may matter to its loop."""
        if self._room < 0:
            return False
        if self._cycle is None:
            self._cycle = Cycle(None)
            self._slots, self._polled = self._steering()
        places = [(group.place, group.blocks.tobytes()) for group, _ in waiting]
        values = [g.values[s].tobytes() for g, slots in waiting for s in slots if s in self._slots]
        return self._cycle.repeats(
            (places, values, [buffer.flat[at] for buffer, at in self._polled])
        )

    def _steering(self) -> tuple[set[int], list[tuple[Buffer, int]]]:
        """A stored value matters only if something that matters is read from where it goes."""
        roots: set[Value] = {block.condition for block in self._flow.blocks if block.condition}
        roots.update(value for op in self._touched for value in op.named(*ADDRESS_ROLES, "mask"))
        while True:
            steering = self._flow.influences(roots)
            readers = (op for op in self._touched if steering.intersection(op.results))
            polled = set().union(*(self._touched[op] for op in readers))
            seen = _bytes(polled)
            writers = (op for op in self._touched if op.name in WRITES)
            heard = (op for op in writers if not seen.isdisjoint(_bytes(self._touched[op])))
            if (stored := {value for op in heard for value in op.operands}) <= roots:
                return {value.slot for value in steering}, list(polled)
            roots |= stored


def _bytes(elements: set[tuple[Buffer, int]]) -> set[int]:
    """As addresses, since arguments may overlap."""
    starts = {buffer: buffer.flat.ctypes.data for buffer in {buffer for buffer, _ in elements}}
    return {starts[b] + at * b.itemsize + i for b, at in elements for i in range(b.itemsize)}
