"""Which elements an access touches, one by one. Always right; subclasses add faster ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...ir.elements import Array
from .space import Buffer, Memory, of_lanes


class OutOfBounds(Exception):
    def __init__(self, buffer: Buffer, lane: int, offset: int) -> None:
        self.buffer, self.lane, self.offset = buffer, lane, offset


class Touch(NamedTuple):
    """The part of an access that falls on one buffer. A mask of None is all true."""

    buffer: Buffer
    offsets: Array
    active: Array | None
    stray: Array | None
    """Elements that the op asks for and the buffer does not have. They are not active."""
    lanes: Array | None
    """The lanes that go to this buffer, to which the fields above are cut down. None is all."""

    def lane(self, position: int) -> int:
        return position if self.lanes is None else int(self.lanes[position])

    def cut(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.lanes is None else (len(self.lanes), *shape[1:])

    def refuse_strays(self) -> None:
        if self.stray is not None:
            stray, offsets = np.broadcast_arrays(self.stray, self.offsets)
            first = tuple(np.argwhere(stray)[0])
            raise OutOfBounds(self.buffer, self.lane(int(first[0])), int(offsets[first]))

    def select(self, shape: tuple[int, ...], *tiles: Array) -> list[Array]:
        """The active offsets, then the matching elements of each tile, as flat arrays."""
        shape, own = self.cut(shape), (of_lanes(tile, self.lanes) for tile in tiles)
        full = [np.broadcast_to(tile, shape) for tile in (self.offsets, *own)]
        if self.active is None:
            return [tile.ravel() for tile in full]
        active = np.broadcast_to(self.active, shape)
        return [tile[active] for tile in full]

    def place(self, tile: Array, values: Array) -> None:
        """The reverse of `select`: puts a value for each active element into a full tile."""
        own = tile if self.lanes is None else tile[self.lanes]
        if self.active is None:
            own[...] = values.reshape(own.shape)
        else:
            own[np.broadcast_to(self.active, own.shape)] = values
        if self.lanes is not None:
            tile[self.lanes] = own


def conjunction(*masks: Array | None) -> Array | None:
    partial = [mask for mask in masks if mask is not None and not mask.all()]
    return reduce(np.logical_and, partial) if partial else None


class Footprint(ABC):
    """Reads and writes deal in bits: unsigned integers of the element's size."""

    memory: Memory
    shape: tuple[int, ...]
    may_have_padded = True
    """False once a read is known to have left nothing out."""

    @abstractmethod
    def addresses(self) -> tuple[Array, Array]:
        """Base pointers and element offsets from them, broadcastable to (batch, *shape)."""

    @abstractmethod
    def mask(self) -> Array | None:
        """The elements that the op asks for."""

    def touches(self) -> Iterator[Touch]:
        (bases, offsets), mask = self.addresses(), self.mask()
        for buffer, lanes in self.memory.owners(bases):
            starts = (of_lanes(bases, lanes) - buffer.address) // buffer.itemsize
            own_offsets, wanted = starts + of_lanes(offsets, lanes), of_lanes(mask, lanes)
            inside = buffer.contains(own_offsets)
            stray = ~inside if wanted is None else wanted & ~inside
            if stray.any():
                yield Touch(buffer, own_offsets, conjunction(wanted, inside), stray, lanes)
            else:
                yield Touch(buffer, own_offsets, wanted, None, lanes)

    def read(self, padding: Array, undefined: Array) -> Array:
        touches = list(self.touches())
        if touches[0].lanes is None:
            result = _read(touches[0], padding, undefined)
            return result if result.ndim else result.reshape((1,) * (len(self.shape) + 1))
        result = np.empty((_batch(touches), *self.shape), undefined.dtype)
        for touch in touches:
            result[touch.lanes] = _read(touch, of_lanes(padding, touch.lanes), undefined)
        return result

    def write(self, tile: Array) -> None:
        for touch in self.checked_touches():
            masks = () if touch.active is None else (touch.active,)
            batch = max(map(len, (tile, touch.offsets, *masks)))
            offsets, values = touch.select((batch, *self.shape), tile)
            touch.buffer.flat[offsets] = values

    def checked_touches(self) -> list[Touch]:
        touches = list(self.touches())
        for touch in () if self.memory.forgiving else touches:
            touch.refuse_strays()
        return touches


def _batch(touches: list[Touch]) -> int:
    return sum(len(touch.lanes) for touch in touches if touch.lanes is not None)


def _read(touch: Touch, padding: Array, undefined: Array) -> Array:
    result = padding
    if touch.buffer.span:
        values = touch.buffer.flat.take(touch.offsets, mode="clip")
        result = values if touch.active is None else np.where(touch.active, values, result)
    return result if touch.stray is None else np.where(touch.stray, undefined, result)
