"""The address space of a launch.

Each array gets a range of made-up addresses, far from every other. So a pointer tells which
argument it came from, and no address reaches anything but that argument's own elements.
Overlapping arguments still share storage, because each is a view of the caller's memory.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...ir.elements import UNSIGNED, Array

RANGE_BITS = 44
_FEW = 8


class Buffer:
    """An array argument, with strides that are non-negative multiples of its item size."""

    def __init__(
        self, name: str, array: Array, strides: Sequence[int] | None = None, source: Any = None
    ) -> None:
        self.source = source
        """The caller's own object for this array."""
        self.name, self.array, self.shape = name, array, array.shape
        self.itemsize = itemsize = array.itemsize
        self.strides = tuple(strides or (stride // itemsize for stride in array.strides))
        self.address, self.is_table = 0, False
        self.is_constant = False
        """Whether no store of the launch can reach it. A read-only view may alias an output."""
        bits = array.view(UNSIGNED[itemsize])
        self.flat = bits.reshape(-1) if array.flags.c_contiguous else self._spanned(bits)
        self.span = len(self.flat)
        self.has_gaps = not array.flags.c_contiguous and self._has_gaps()

    def _spanned(self, bits: Array) -> Array:
        span = 1 + sum((extent - 1) * stride for stride, extent, _ in self._axes)
        return as_strided(bits, (span,), (self.itemsize,))

    @cached_property
    def _axes(self) -> list[tuple[int, int, int]]:
        """(stride, extent, axis) of each axis that moves through memory, widest stride first."""
        axes = zip(self.strides, self.shape, range(len(self.shape)), strict=True)
        return sorted((axis for axis in axes if axis[0] and axis[1] > 1), reverse=True)

    @cached_property
    def interleaved(self) -> bool:
        """Whether an offset fails to determine an index, as in a sliding window."""
        reach = 0
        for stride, extent, _ in reversed(self._axes):
            if stride <= reach:
                return True
            reach += (extent - 1) * stride
        return False

    def _has_gaps(self) -> bool:
        elements = np.prod([extent for _, extent, _ in self._axes])
        return bool(elements < self.span) and not self.interleaved

    def indices(self, offsets: Any) -> tuple[list[Any], Any]:
        """The index along each axis of element offsets, and what is left over in a gap."""
        index = [offsets * 0] * len(self.shape)
        for stride, _, axis in self._axes:
            index[axis], offsets = divmod(offsets, stride)
        return index, offsets

    def index(self, offset: int) -> tuple[int, ...]:
        index, rest = self.indices(int(offset))
        if rest and index:  # in a gap, or past an array too short to have a stride that counts
            index[-1] += rest
        return tuple(index)

    def offsets(self) -> Array:
        """The offset of every element."""
        axes = np.indices(self.shape, sparse=True)
        return sum(map(np.multiply, axes, self.strides), np.zeros(self.shape, np.int64))

    def contains(self, offsets: Array) -> Array:
        inside = offsets.view(np.uint64) < self.span
        if self.has_gaps:
            index, rest = self.indices(offsets)
            inside &= rest == 0
            for _, extent, axis in self._axes:
                inside &= index[axis] < extent
        return inside

    def window(self, start: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """One tile, with a batch axis."""
        size, flat = self.itemsize, self.flat
        return np.ndarray(
            (1, *shape), flat.dtype, flat, start * size, [0, *[stride * size for stride in strides]]
        )

    def windows(self, shape: Sequence[int], strides: Sequence[int], reach: int) -> Array:
        """Entry `i` is the tile that starts at element `i`. It ends at `i + reach`."""
        size = self.itemsize
        byte_strides = (size, *[stride * size for stride in strides])
        return np.ndarray((self.span - reach, *shape), self.flat.dtype, self.flat, 0, byte_strides)


class Table(NamedTuple):
    """Rows of 64-bit words, through which a kernel reads a list of arrays."""

    name: str
    rows: Sequence[Sequence[Buffer | int]]


_NOTHING = Buffer("(no argument)", np.empty(0, np.uint8))
"""Range 0 holds the null pointer, and stands in for every wild one."""


class Memory:
    def __init__(self) -> None:
        self.buffers = [_NOTHING]
        self.version = 0
        """Grows whenever memory may have changed."""
        self.forgiving = False
        """A sanitizer reports what has no meaning, so it is skipped and the launch goes on."""

    def _add(self, buffer: Buffer) -> int:
        buffer.address = (len(self.buffers) << RANGE_BITS) + (1 << RANGE_BITS - 1)
        self.buffers.append(buffer)
        return buffer.address

    def word(self, parameter: Buffer | Table | float) -> float:
        """The number that stands for a parameter. An array or a table is given its address."""
        if isinstance(parameter, Table):
            rows = [[self.word(cell) for cell in row] for row in parameter.rows]
            parameter = Buffer(parameter.name, np.array(rows, np.int64))
            parameter.is_table = True
        return self._add(parameter) if isinstance(parameter, Buffer) else parameter

    def protect_all_but(self, written: Sequence[Buffer]) -> None:
        """Marks the buffers that cannot change, so that loads from them need no copy."""
        for buffer in self.buffers[1:] if len(written) <= _FEW else ():
            if buffer not in written and not any(
                np.may_share_memory(buffer.flat, other.flat) for other in written
            ):
                buffer.is_constant, buffer.flat.flags.writeable = True, False

    def owner(self, address: int) -> Buffer:
        number = address >> RANGE_BITS
        return self.buffers[number if 0 <= number < len(self.buffers) else 0]

    def owners(self, addresses: Array) -> Iterator[tuple[Buffer, Array | None]]:
        """Each buffer that the addresses point into, and the lanes that do (None for all)."""
        numbers = addresses.reshape(len(addresses), -1)[:, 0] >> RANGE_BITS
        if len(numbers) == 1 or numbers.min() == numbers.max():
            yield self.owner(int(numbers[0]) << RANGE_BITS), None
            return
        order = np.argsort(numbers, kind="stable")
        for lanes in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield self.owner(int(numbers[lanes[0]]) << RANGE_BITS), lanes


def of_lanes(tile: Any, lanes: Array | None) -> Any:
    """The part of a tile that some lanes hold. What all lanes share is kept as it is."""
    return tile if lanes is None or not np.ndim(tile) or len(tile) == 1 else tile[lanes]
