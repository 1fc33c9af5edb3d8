"""Data races between blocks.

Each cell remembers its last plain write and, for each other kind of access, the last two blocks
that made one. A stamp packs the block, its epoch and the op.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..interpreter.group import Group, Launch
from ..interpreter.memory.footprint import Touch
from ..interpreter.memory.space import Buffer
from ..interpreter.plan import Plan
from ..ir import Op
from ..ir.elements import Array
from ..ir.kinds import ACCESSES, LOADS
from .findings import Report
from .ordering import Ordering
from .shadow import Shadow, shadows

_CONFLICTS = {
    "read": ("write", "atomic write"),
    "write": ("write", "read", "atomic write", "atomic read"),
    "atomic read": ("write",),
    "atomic write": ("write", "read"),
}


def _kind(op: Op) -> str:
    # An atomic of block scope gives other blocks no guarantee.
    atomic = op.attributes["order"] != "weak" and op.attributes.get("scope") != "block"
    return "atomic " * atomic + ("read" if op.name in LOADS else "write")


class Races:
    def __init__(self, launch: Launch, plan: Plan, written: set[int], report: Report) -> None:
        self.launch, self.report = launch, report
        self.shadows = shadows(launch.memory.buffers, written)
        blocks = math.prod(launch.grid)
        self.ordering = Ordering(blocks)
        self.ops = [op for op in plan.ops if op.name in ACCESSES]
        self.numbers = {op: number for number, op in enumerate(self.ops)}
        self.op_bits, self.block_shift = len(self.ops).bit_length(), 63 - blocks.bit_length()

    def access(self, op: Op, group: Group, shape: tuple[int, ...], touches: list[Touch]) -> None:
        kind, order = _kind(op), op.attributes["order"]
        acquire = kind.startswith("atomic") and order in ("acquire", "acq_rel")
        release = kind.startswith("atomic") and order in ("release", "acq_rel")
        epochs = self.ordering.epochs(group.blocks, release)
        stamps = (group.blocks + 1) << self.block_shift | epochs << self.op_bits | self.numbers[op]
        for touch in touches:
            if not (shadow := self.shadows.get(touch.buffer.address)):
                continue
            lanes = stamps.reshape(-1, *[1] * len(shape))
            offsets, marks = touch.select((len(stamps), *shape), lanes)
            parts = shadow.cells(touch.buffer, offsets)
            if acquire or release:
                addresses = shadow.start + parts[0] * shadow.cell_bytes
                self.ordering.synchronise(self._block(marks), addresses, acquire, release)
            for cells in parts:
                for other_kind, earlier in self._meetings(shadow, kind, cells, marks):
                    self._check(
                        op,
                        kind,
                        other_kind,
                        touch.buffer,
                        offsets,
                        marks,
                        earlier,
                    )

    def _block(self, stamps: Array) -> Array:
        return (stamps >> self.block_shift) - 1

    def _foreign(self, theirs: Array, mine: Array) -> Array:
        return (theirs != 0) & ((theirs ^ mine) >> self.block_shift != 0)

    def _meetings(
        self, shadow: Shadow, kind: str, cells: Array, stamps: Array
    ) -> Iterator[tuple[str, Array]]:
        """Records the access, and yields the stamps of accesses that could conflict with it."""
        for (other_kind, _), plane in list(shadow.planes.items()):
            if other_kind in _CONFLICTS[kind] and (earlier := plane.take(cells)).any():
                yield other_kind, earlier
        latest = shadow.planes[kind, 0]
        displaced = None if kind == "write" else latest.take(cells)
        latest[cells] = stamps
        winners = latest.take(cells)
        if displaced is None:
            if not np.array_equal(winners, stamps):
                yield kind, winners
            return
        for loser in (displaced, stamps):
            if (lost := self._foreign(loser, winners)).any():
                shadow.planes[kind, 1][cells[lost]] = loser[lost]

    def _check(
        self,
        op: Op,
        kind: str,
        other_kind: str,
        buffer: Buffer,
        offsets: Array,
        stamps: Array,
        earlier: Array,
    ) -> None:
        suspects = np.flatnonzero(self._foreign(earlier, stamps))
        theirs, mine = earlier[suspects], stamps[suspects]
        changes = np.ones(len(suspects), np.bool_)  # neighbours mostly repeat the same pair
        changes[1:] = (theirs[1:] != theirs[:-1]) | (mine[1:] != mine[:-1])
        for position in suspects[changes].tolist():
            stamp = int(earlier[position])
            block, other_block = (int(self._block(s[position])) for s in (stamps, earlier))
            epoch, op_number = divmod(stamp % (1 << self.block_shift), 1 << self.op_bits)
            if not self.ordering.precedes(other_block, epoch, block):
                article = "n" * other_kind.startswith("a")
                self.report(
                    "race",
                    f"this {kind} races with a{article} {other_kind} by another block; no release"
                    " and acquire orders them",
                    op,
                    block,
                    argument=buffer.name,
                    index=buffer.index(offsets[position]),
                    other_location=self.ops[op_number].location,
                    other_block=self.launch.block(other_block),
                )
                return

    def unwritten(self, buffer: Buffer) -> Array:
        """True for each element that no block has written."""
        untouched = np.ones(buffer.shape, np.bool_)
        if shadow := self.shadows.get(buffer.address):
            cells = shadow.cells(buffer, buffer.offsets())[0]
            for (kind, _), plane in shadow.planes.items():
                if kind.endswith("write"):
                    untouched &= plane[cells] == 0
        return untouched
