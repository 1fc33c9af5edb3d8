"""Data races between blocks, and between the elements of one store.

Each cell remembers its last plain write and, for each other kind of access, the last two blocks
that made one. A stamp packs the block, its epoch and the op.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..interpreter.group import Group, Launch
from ..interpreter.memory.footprint import Footprint, Touch
from ..interpreter.memory.space import Buffer
from ..interpreter.memory.tiles import Tiles
from ..ir import Op
from ..ir.elements import Array, unsigned
from ..ir.kinds import LOADS, STORES
from .findings import Reporter
from .ordering import Ordering
from .sequences import Sequences, is_atomic, releases
from .shadow import Shadow, shadows

_CONFLICTS = {
    "read": ("write", "atomic write"),
    "write": ("write", "read", "atomic write", "atomic read"),
    "atomic read": ("write",),
    "atomic write": ("write", "read"),
}


def _kind(op: Op) -> str:
    return "atomic " * is_atomic(op) + ("read" if op.name in LOADS else "write")


class _Elements:
    """The elements that an access has in one buffer, in flat arrays."""

    def __init__(
        self, op: Op, touch: Touch, shape: tuple[int, ...], stamps: Array, value: Array | None
    ) -> None:
        self.op, self.buffer = op, touch.buffer
        self._touch, self._shape, self._value = touch, (len(stamps), *shape), value
        self.offsets, self.stamps = touch.select(self._shape, self._by_lane(stamps))

    def _by_lane(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (len(self._shape) - 1))

    def of(self, tile: Array) -> Array:
        return self._touch.select(self._shape, tile)[1]

    def lanes(self) -> Array:
        return self.of(self._by_lane(np.arange(self._shape[0])))

    @cached_property
    def stored(self) -> Array:
        assert self._value is not None
        return self.of(unsigned(self._value))


class Races:
    def __init__(
        self,
        launch: Launch,
        ops: list[Op],
        written: set[int],
        plain: list[Buffer],
        report: Reporter,
    ) -> None:
        """`plain` are the buffers that may get an access which is not atomic."""
        self._launch, self._report, self._ops = launch, report, ops
        self.shadows = shadows(launch.memory.buffers, written)
        self._can_race = any(buffer.address in self.shadows for buffer in plain)
        blocks = math.prod(launch.grid)
        self._ordering = Ordering(blocks)
        self._sequences = Sequences(self._ordering)
        self._numbers = {op: number for number, op in enumerate(ops)}
        self._op_bits, self._block_shift = len(ops).bit_length(), 63 - blocks.bit_length()
        self._reported: dict[tuple[Op, Op, Buffer], bool] = {}
        """For each pair of ops that raced, whether they have only stored equal values."""

    def access(
        self,
        op: Op,
        group: Group,
        footprint: Footprint,
        buffers: list[Buffer],
        value: Array | None = None,
        wrote: Array | None = None,
    ) -> None:
        """A store comes here before it runs, with its `value`. A compare-and-swap has `wrote`."""
        if not any(buffer.address in self.shadows for buffer in buffers):
            return
        blocks, epochs = group.blocks, self._ordering.epochs[group.blocks]
        stamps = (blocks + 1) << self._block_shift | epochs << self._op_bits | self._numbers[op]
        if len(buffers) == 1 and self._record_whole_tiles(op, footprint, buffers[0], stamps):
            return
        for touch in footprint.touches():
            if not (shadow := self.shadows.get(touch.buffer.address)):
                continue
            elements = _Elements(op, touch, footprint.shape, stamps, value)
            parts = shadow.cells(touch.buffer, elements.offsets)
            if not self._can_race:  # `unwritten` still needs to know
                for cells in parts:
                    shadow.plane(_kind(op))[cells] = elements.stamps
                continue
            if self._sequences.concern(op, shadow):
                done = np.ones(len(parts[0]), np.bool_) if wrote is None else elements.of(wrote)
                self._sequences.access(op, shadow, blocks, elements.lanes(), parts[0], done)
            for cells in parts:
                for earlier in self._conflicting(shadow, op, cells):
                    self._check(elements, earlier)
                if _kind(op) == "write" and not _increases(cells):
                    self._check_collisions(elements, shadow.plane("write"), cells)
                self._record(shadow, op, cells, elements.stamps)
        if is_atomic(op):
            self._ordering.end_op(blocks, releases(op))

    def _record_whole_tiles(
        self, op: Op, footprint: Footprint, buffer: Buffer, stamps: Array
    ) -> bool:
        """The short way, for a plain access to tiles that no other block has a claim on."""
        if not isinstance(footprint, Tiles) or op.attributes["order"] != "weak":
            return False
        shadow = self.shadows[buffer.address]
        if (cells := shadow.tile_cells(buffer, footprint, len(stamps))) is None:
            return False
        if op.name not in LOADS and not _increases(cells) and len(np.unique(cells)) < len(cells):
            return False
        if any(self._foreign(s, stamps).any() for s in self._conflicting(shadow, op, cells)):
            return False
        self._record(shadow, op, cells, stamps)
        return True

    def _block(self, stamp: int) -> int:
        return (int(stamp) >> self._block_shift) - 1

    def _foreign(self, theirs: Array, mine: Array) -> Array:
        return (theirs != 0) & ((theirs ^ mine) >> self._block_shift != 0)

    def _conflicting(self, shadow: Shadow, op: Op, cells: Array) -> Iterator[Array]:
        """The stamps of earlier accesses that could conflict with this one."""
        for (kind, _), plane in list(shadow.planes.items()):
            if kind in _CONFLICTS[_kind(op)] and (earlier := plane.take(cells)).any():
                yield earlier

    def _record(self, shadow: Shadow, op: Op, cells: Array, stamps: Array) -> None:
        latest = shadow.plane(kind := _kind(op))
        displaced = None if kind == "write" else latest.take(cells)
        latest[cells] = stamps
        if displaced is not None:
            winners = latest.take(cells)
            for loser in (displaced, stamps):
                if (lost := self._foreign(loser, winners)).any():
                    shadow.plane(kind, 1)[cells[lost]] = loser[lost]

    def _check_collisions(self, elements: _Elements, scratch: Array, cells: Array) -> None:
        """Finds the elements of one write that share a cell."""
        scratch[cells] = positions = np.arange(len(cells))
        if np.array_equal(winners := scratch.take(cells), positions):
            return
        op, rivals = elements.op, elements.stamps[winners]
        if op.name in STORES and op.attributes["order"] == "weak":
            clash = (rivals == elements.stamps) & (elements.stored != elements.stored[winners])
            if clash.any():
                message = (
                    "this store gives one element different values, through duplicate indices or a"
                    " zero stride; which of them stays is undefined"
                )
                self._report_at(elements, int(clash.argmax()), message)
        self._check(elements, rivals, winners)

    def _check(self, elements: _Elements, earlier: Array, winners: Array | None = None) -> None:
        """`winners` is given where the other accesses are elements of this same op."""
        op, buffer = elements.op, elements.buffer
        if not len(suspects := np.flatnonzero(self._foreign(earlier, elements.stamps))):
            return
        numbers = earlier[suspects] % (1 << self._op_bits)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            pair = op, (other := self._ops[number]), buffer
            if self._reported.get(pair) is False:
                continue
            own, equal = suspects[numbers == number], False
            if (position := self._first_unordered(elements.stamps, earlier, own)) is None:
                continue
            if op.name in STORES and other.name in STORES:
                held = (
                    buffer.flat[elements.offsets] if winners is None else elements.stored[winners]
                )
                own = own[(held != elements.stored)[own]]
                unequal = self._first_unordered(elements.stamps, earlier, own)
                position, equal = (position, True) if unequal is None else (unequal, False)
            self._reported[pair] = equal
            message = (
                f"this {_kind(op)} races with a{'n' * is_atomic(other)} {_kind(other)} by another"
                " block; no release and acquire orders them"
            )
            self._report_at(
                elements,
                position,
                message + ". The two stored equal values" * equal,
                other_location=other.location,
                other_block=self._launch.block(self._block(earlier[position])),
                equal_values=equal,
            )

    def _first_unordered(self, stamps: Array, earlier: Array, suspects: Array) -> int | None:
        theirs, mine = earlier[suspects], stamps[suspects]
        changes = np.ones(len(suspects), np.bool_)  # neighbours mostly repeat the same pair
        changes[1:] = (theirs[1:] != theirs[:-1]) | (mine[1:] != mine[:-1])
        theirs, mine, suspects = theirs[changes], mine[changes], suspects[changes]
        epochs = theirs % (1 << self._block_shift) >> self._op_bits
        pairs = (theirs >> self._block_shift) - 1, epochs, (mine >> self._block_shift) - 1
        doubtful = ~self._ordering.plainly_precede(*pairs)
        rows = (column[doubtful].tolist() for column in (suspects, *pairs))
        for position, *pair in zip(*rows, strict=True):
            if not self._ordering.precedes(*pair):
                return position
        return None

    def _report_at(self, elements: _Elements, position: int, message: str, **more: object) -> None:
        buffer, block = elements.buffer, self._block(elements.stamps[position])
        index = buffer.index(elements.offsets[position])
        self._report("race", message, elements.op, block, argument=buffer.name, index=index, **more)

    def unwritten(self, buffer: Buffer) -> Array:
        """True for each element that no block has written."""
        untouched = np.ones(buffer.shape, np.bool_)
        if shadow := self.shadows.get(buffer.address):
            cells = shadow.cells(buffer, buffer.offsets())[0]
            for (kind, _), plane in shadow.planes.items():
                if kind.endswith("write"):
                    untouched &= plane[cells] == 0
        return untouched


def _increases(cells: Array) -> bool:
    return bool((cells[1:] > cells[:-1]).all())
