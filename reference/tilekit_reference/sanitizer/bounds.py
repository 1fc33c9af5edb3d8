"""Accesses that leave their array, whether or not they leave its memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..interpreter.memory.footprint import Footprint, Touch
from ..interpreter.memory.space import Buffer
from ..interpreter.memory.tiles import Tiles, highest, lowest
from ..ir import Op
from ..ir.elements import Array
from .findings import first


class Violation(NamedTuple):
    message: str
    lane: int
    buffer: Buffer
    element: tuple[int, ...]


def of_tiles(tiles: Tiles) -> Iterator[Violation]:
    yield from _slice_past_parent(tiles)
    if tiles.view.sparse_axis is not None:  # advanced indexing pads whatever it misses
        return
    for axis, (origin, extent) in enumerate(zip(tiles.origins, tiles.extents, strict=True)):
        room = extent - origin
        needed = tiles.shape[axis] if tiles.unchecked[axis] else 1
        if lowest(origin) >= 0 and lowest(room) >= needed:
            continue
        bad = np.atleast_1d((origin < 0) | (room < needed))
        lane, base, end, *origins = first(bad, tiles.base, extent, *tiles.origins)
        message = "the tile lies wholly outside its array"
        if 0 <= origins[axis] < end:
            message = "the tile crosses the end of its array, and check_bounds is off"
            origins[axis] = end
        element = _in_array_order(tiles, origins)
        buffer = tiles.memory.owner(base)
        if base != buffer.address or end not in buffer.shape:
            message += f", a slice of length {end} along axis {tiles.view.axes[axis]}"
        yield Violation(message, lane, buffer, element)


def _in_array_order(tiles: Tiles, values: Sequence[int]) -> tuple[int, ...]:
    return tuple(value for _, value in sorted(zip(tiles.view.axes, values, strict=True)))


def _slice_past_parent(tiles: Tiles) -> Iterator[Violation]:
    for buffer, owned in tiles.memory.owners(np.atleast_1d(tiles.base)):
        if len(buffer.shape) != len(tiles.shape) or buffer.interleaved:
            continue
        offset = (tiles.base - buffer.address) // buffer.itemsize
        corner, rest = buffer.indices(offset)
        ends = [
            corner[a] + extent for a, extent in zip(tiles.view.axes, tiles.extents, strict=True)
        ]
        past = (offset < 0) | (rest != 0)
        for axis, end in zip(tiles.view.axes, ends, strict=True):
            past = past | (end > buffer.shape[axis])
        for axis, stride in zip(tiles.view.axes, tiles.strides, strict=True):
            past = past & (stride == buffer.strides[axis])  # else it is no slice of this array
        if owned is not None:
            past = past & owned
        if highest(past * 1):
            lane, start, *last = first(np.atleast_1d(past), offset, *(end - 1 for end in ends))
            element = buffer.index(start) if start < 0 else _in_array_order(tiles, last)
            yield Violation("the slice reaches past its parent", lane, buffer, element)


def of_pointers(
    op: Op, operands: Sequence[Array], footprint: Footprint, touches: list[Touch]
) -> Iterator[Violation]:
    message = "an unchecked index lies outside its array"
    indices, mask = [operands[i] for i in op.positions("axis_index")], footprint.mask()
    for buffer, offsets, _, stray in touches:
        # An index past the end of a row still lands in the array, in the next row.
        whole = len(touches) == 1 and (operands[0] == buffer.address).all()
        if whole and len(indices) == len(buffer.shape) > 1:
            for index, extent in zip(indices, buffer.shape, strict=True):
                outside = (index < 0) | (index >= extent)
                if (outside := outside if mask is None else outside & mask).any():
                    lane, *element = first(outside, *indices)
                    yield Violation(message, lane, buffer, tuple(element))
        if stray is not None:
            lane, offset = first(stray, offsets)
            yield Violation(message, lane, buffer, buffer.index(offset))
