"""Which elements an access touches, one by one. Always right; subclasses add faster ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...ir.elements import Array
from .space import Buffer, Memory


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

    def refuse_strays(self) -> None:
        if self.stray is not None:
            stray, offsets = np.broadcast_arrays(self.stray, self.offsets)
            first = tuple(np.argwhere(stray)[0])
            raise OutOfBounds(self.buffer, int(first[0]), int(offsets[first]))

    def select(self, shape: tuple[int, ...], *tiles: Array) -> list[Array]:
        """The active offsets, then the matching elements of each tile, as flat arrays."""
        full = [np.broadcast_to(tile, shape) for tile in (self.offsets, *tiles)]
        if self.active is None:
            return [tile.ravel() for tile in full]
        active = np.broadcast_to(self.active, shape)
        return [tile[active] for tile in full]


def conjunction(*masks: Array | None) -> Array | None:
    partial = [mask for mask in masks if mask is not None and not mask.all()]
    return reduce(np.logical_and, partial) if partial else None


class Footprint(ABC):
    """Reads and writes deal in bits: unsigned integers of the element's size."""

    memory: Memory
    shape: tuple[int, ...]

    @abstractmethod
    def addresses(self) -> tuple[Array, Array]:
        """Base pointers and element offsets from them, broadcastable to (batch, *shape)."""

    @abstractmethod
    def mask(self) -> Array | None:
        """The elements that the op asks for."""

    def touches(self) -> Iterator[Touch]:
        (bases, offsets), mask = self.addresses(), self.mask()
        for buffer, owned in self.memory.owners(bases):
            own_offsets = (bases - buffer.address) // buffer.itemsize + offsets
            wanted = conjunction(mask, owned)
            inside = buffer.contains(own_offsets)
            stray = ~inside if wanted is None else wanted & ~inside
            if stray.any():
                yield Touch(buffer, own_offsets, conjunction(wanted, inside), stray)
            else:
                yield Touch(buffer, own_offsets, wanted, None)

    def read(self, padding: Array, undefined: Array) -> Array:
        result = padding
        for buffer, offsets, active, stray in self.touches():
            if buffer.span:
                values = buffer.flat.take(offsets, mode="clip")
                result = values if active is None else np.where(active, values, result)
            if stray is not None:
                result = np.where(stray, undefined, result)
        return result if result.ndim else result.reshape((1,) * (len(self.shape) + 1))

    def write(self, tile: Array) -> None:
        for touch in self.checked_touches():
            masks = () if touch.active is None else (touch.active,)
            batch = max(map(len, (tile, touch.offsets, *masks)))
            offsets, values = touch.select((batch, *self.shape), tile)
            touch.buffer.flat[offsets] = values

    def checked_touches(self) -> list[Touch]:
        touches = list(self.touches())
        for touch in touches:
            touch.refuse_strays()
        return touches
