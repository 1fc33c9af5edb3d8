"""Races between a launch that starts early and the launches that may still be running.

Until a block waits, it may not see what they write. If they let it start before their end, it may
also overwrite what they have yet to read.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from ..interpreter.group import Group, Launch
from ..interpreter.memory.footprint import Footprint
from ..interpreter.memory.space import Buffer
from ..ir import Op
from ..ir.elements import Array
from ..ir.kinds import LOADS
from .contents import FindAllocation
from .findings import Reporter
from .sequences import is_atomic
from .shadow import Shadow, start_of

_WAIT, _LET_NEXT_START = "gdc_wait_tko", "gdc_launch_dependents_tko"
CONTROLS = _WAIT, _LET_NEXT_START
_MOST_USES = 64
"""Launches that never wait would otherwise pile up."""


class _Use(NamedTuple):
    """What an unfinished launch did to one of its arrays, which this does not keep alive."""

    kernel: str
    owner: "weakref.ref[Any]"
    start: int
    end: int
    shadow: Shadow | None
    """None if the array was only read. Which elements were is then not known."""
    still_reads: bool

    def conflicts(self, op: Op, addresses: Array) -> Array:
        is_overwritten = self.still_reads and op.name not in LOADS
        if self.shadow is None:
            return is_overwritten & (addresses >= self.start) & (addresses < self.end)
        kinds = ["write", *["read"] * is_overwritten, *["atomic write"] * (not is_atomic(op))]
        return self.shadow.has(kinds, addresses)


class EarlyStart:
    def __init__(self, launch: Launch, report: Reporter) -> None:
        self._launch, self._report = launch, report
        self._earlier: list[_Use] = [use for use in launch.unfinished if use.owner() is not None]
        self._waited, self._let_start = np.zeros((2, np.prod(launch.grid)), np.bool_)
        self._outlasts_earlier = False
        self._loaded: set[Buffer] = set()

    def control(self, op: Op, group: Group) -> None:
        if op.name == _WAIT:
            self._outlasts_earlier |= not self._let_start[group.blocks].all()
        (self._waited if op.name == _WAIT else self._let_start)[group.blocks] = True

    def access(self, op: Op, group: Group, footprint: Footprint, buffers: list[Buffer]) -> None:
        self._loaded.update(buffers if op.name in LOADS else ())
        if not self._earlier or self._waited[group.blocks].all():
            return
        shape = len(group.blocks), *footprint.shape
        for touch in footprint.touches():
            buffer = touch.buffer
            offsets, blocks = touch.select(shape, group.blocks.reshape(-1, *[1] * (len(shape) - 1)))
            addresses = start_of(buffer) + offsets.astype(np.int64) * buffer.itemsize
            for use in self._earlier:
                if (races := use.conflicts(op, addresses) & ~self._waited[blocks]).any():
                    message = (
                        f"this launch starts early, and this access races with kernel {use.kernel},"
                        " which may still run. Call ct.grid_dependency_control_wait() before it"
                    )
                    block, index = blocks[races.argmax()], buffer.index(offsets[races.argmax()])
                    self._report("race", message, op, block, argument=buffer.name, index=index)

    def finish(self, shadows: dict[int, Shadow], find_allocation: FindAllocation) -> None:
        uses = [] if self._outlasts_earlier else self._earlier[-_MOST_USES:]
        still_reads = bool(self._let_start.any())
        for buffer in self._launch.memory.buffers[1:]:
            shadow = shadows.get(buffer.address)
            is_used = shadow or (still_reads and buffer in self._loaded)
            if is_used and (allocation := find_allocation(buffer.source)):
                start, owner = start_of(buffer), weakref.ref(allocation.owner)
                if 0 <= start - allocation.address < len(allocation.data):  # it is no copy
                    place = start, start + buffer.flat.nbytes
                    uses.append(_Use(self._launch.name, owner, *place, shadow, still_reads))
        self._launch.trail.unfinished = uses
