"""Reads and updates the marks on the arguments' bytes as one launch accesses them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..interpreter.memory.footprint import Footprint
from ..interpreter.memory.space import Buffer, Memory
from ..interpreter.ops.access import Locate
from ..ir.elements import UNSIGNED, Array
from . import contents
from .contents import PAGE, Allocation, Cause, Contents, FindAllocation
from .shadow import sparse_zeros


class Access(NamedTuple):
    locate: Locate
    operands: Sequence[Array]
    footprint: Footprint
    buffers: list[Buffer]

    @property
    def zero(self) -> Array:
        return np.zeros((), UNSIGNED[max(buffer.itemsize for buffer in self.buffers)])


class _Place(NamedTuple):
    allocation: Allocation
    contents: Contents
    start: int
    """The buffer's first byte in the allocation."""


class UndefinedMemory:
    """The marks are laid out as a second address space, so that an access finds its own there."""

    def __init__(self, memory: Memory, find_allocation: FindAllocation) -> None:
        self._memory, self._find_allocation = memory, find_allocation
        self._places: dict[Buffer, _Place] = {}
        self._twins: dict[str, Memory] = {}
        self._settled: set[tuple[Contents, int]] = set()
        if contents.any_followed():
            self._find_places()

    def causes(self, access: Access) -> Iterator[tuple[Buffer, Cause, Array]]:
        """Each reason for which elements of an access are undefined, and which elements."""
        if not self._follows(access) or not self._marks(access).any():
            return
        for touch in access.footprint.touches():
            if place := self._places.get(touch.buffer):
                inside = touch.offsets.clip(0, max(touch.buffer.span - 1, 0))
                pages = (inside.ravel() * touch.buffer.itemsize + place.start) // PAGE
                self._settle(place, np.unique(pages).tolist(), touch.buffer.itemsize)
        if not (marks := np.ascontiguousarray(self._marks(access))).any():
            return
        numbers = marks[..., None].view(np.uint8).max(-1)
        for buffer, lanes in self._memory.owners(access.operands[0]):
            for number, cause in self._causes_of(buffer).items():
                where = numbers == number
                if lanes is not None:
                    where = where & _by_lane(np.isin(np.arange(len(where)), lanes), where.ndim)
                if where.any():
                    yield buffer, cause, where

    def record(self, access: Access, spoiled: list[tuple[Cause, Array]]) -> None:
        """A write has run. Its elements are now defined, but for those in `spoiled`."""
        if spoiled:
            self._begin_following(access.buffers)
        if not self._follows(access):
            return
        zero, rank = access.zero, len(access.footprint.shape) + 1
        marks = zero.reshape((1,) * rank)
        if spoiled:
            values = access.footprint.read(zero, zero)
            access.locate(self._twin("left"), access.operands).write(values)
            every_byte = int.from_bytes(b"\1" * zero.itemsize)
            for cause, where in spoiled:
                # Zeros are let go: the host's zeroing of them would not show.
                numbers = self._numbers(access, cause).astype(zero.dtype) * zero.dtype.type(
                    every_byte
                )
                marks = np.where(where & (values != 0), _by_lane(numbers, rank), marks)
        access.locate(self._twin("marks"), access.operands).write(marks)

    def _numbers(self, access: Access, cause: Cause) -> Array:
        """What each lane's allocation calls a cause."""
        numbers = np.zeros(len(access.operands[0]), np.uint8)
        for buffer, lanes in self._memory.owners(access.operands[0]):
            if place := self._places.get(buffer):
                numbers[slice(None) if lanes is None else lanes] = place.contents.number(cause)
        return numbers

    def _causes_of(self, buffer: Buffer) -> dict[int, Cause]:
        return self._places[buffer].contents.causes if buffer in self._places else {}

    def _follows(self, access: Access) -> bool:
        return any(buffer in self._places for buffer in access.buffers)

    def _marks(self, access: Access) -> Array:
        return access.locate(self._twin("marks"), access.operands).read(access.zero, access.zero)

    def _settle(self, place: _Place, pages: list[int], itemsize: int) -> None:
        for page in pages:
            if (place.contents, page) not in self._settled:
                self._settled.add((place.contents, page))
                place.contents.notice_host_writes(place.allocation.data, page, itemsize)

    def _allocation(self, buffer: Buffer) -> tuple[Allocation, int] | None:
        """None for a copy, such as of an array on the GPU."""
        if buffer.span and (allocation := self._find_allocation(buffer.source)):
            start = buffer.flat.__array_interface__["data"][0] - allocation.address
            if 0 <= start <= len(allocation.data) - buffer.flat.nbytes:
                return allocation, start
        return None

    def _find_places(self) -> None:
        for buffer in self._memory.buffers[1:]:
            if (found := self._allocation(buffer)) and (own := contents.find(found[0])):
                self._places[buffer] = _Place(found[0], own, found[1])
        self._twins.clear()

    def _begin_following(self, buffers: list[Buffer]) -> None:
        new = [b for b in buffers if b not in self._places and b.array.dtype != np.bool_]
        if found := list(filter(None, map(self._allocation, new))):
            for allocation, _ in found:
                if not contents.find(allocation):
                    contents.follow(allocation)
            self._find_places()

    def _twin(self, plane: str) -> Memory:
        if plane not in self._twins:
            self._twins[plane] = twin = Memory()
            twin.forgiving = True
            for buffer in self._memory.buffers[1:]:
                if place := self._places.get(buffer):
                    data = getattr(place.contents, plane)[place.start :]
                else:
                    data = sparse_zeros(buffer.flat.nbytes, np.uint8)
                strides = [stride * buffer.itemsize for stride in buffer.strides]
                array = np.ndarray(buffer.shape, buffer.flat.dtype, data, 0, strides)
                twin.word(Buffer(buffer.name, array, buffer.strides))
        return self._twins[plane]


def _by_lane(values: Array, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - 1))
