"""Accesses that leave their array or their slice, whether or not they leave its memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..interpreter.memory.footprint import Footprint, Touch
from ..interpreter.memory.space import Buffer, of_lanes
from ..interpreter.memory.tiles import Number, Tiles, highest, lowest, number
from ..ir import Op
from ..ir.elements import Array
from .findings import first


class Violation(NamedTuple):
    message: str
    lane: int
    buffer: Buffer
    element: tuple[int, ...]


class _Slice(NamedTuple):
    """One `Array.slice` on the way to an access."""

    start: Number
    length: Number
    axis: Number


class _Limit(NamedTuple):
    """An index along an axis of the access, once shifted, must be below a length."""

    axis: int
    shift: Number
    length: Number


def violations(op: Op, operands: Sequence[Array], footprint: Footprint) -> Iterator[Violation]:
    numbers = [number(operands[position]) for position in op.positions("slice")]
    slices = [_Slice(*numbers[start : start + 3]) for start in range(0, len(numbers), 3)]
    if isinstance(footprint, Tiles):
        yield from _slices_past_parents(footprint, slices)
        yield from _of_tiles(footprint)
        # Only then can its elements be within its extents and outside the array.
        if footprint.is_whole(footprint.memory.owner(lowest(footprint.base))):
            return
    indices = [operands[position] for position in op.positions("axis_index")]
    for touch in footprint.touches() if _may_stray(footprint) else ():
        if len(indices) == len(touch.buffer.shape) and (len(indices) > 1 or slices):
            yield from _of_indices(touch, operands[0], indices, footprint.mask(), slices)
        if touch.stray is not None:
            lane, offset = first(touch.stray, touch.offsets)
            message = "an unchecked index lies outside its array"
            yield Violation(message, touch.lane(lane), touch.buffer, touch.buffer.index(offset))


def _may_stray(footprint: Footprint) -> bool:
    if not isinstance(footprint, Tiles):
        return True
    owners = footprint.memory.owners(np.atleast_1d(footprint.base))
    return not all(_has_its_layout(footprint, buffer, lanes) for buffer, lanes in owners)


def _has_its_layout(tiles: Tiles, buffer: Buffer, lanes: Array | None) -> bool:
    """Whether the view is the array or a slice of it, so that extents tell what it reaches."""
    if len(buffer.shape) != len(tiles.shape) or buffer.interleaved:
        return False
    pairs = zip(_in_array_order(tiles, tiles.strides), buffer.strides, strict=True)
    return all(np.all(of_lanes(stride, lanes) == own) for stride, own in pairs)


def _of_tiles(tiles: Tiles) -> Iterator[Violation]:
    sparse = tiles.view.sparse_axis
    for axis, (origin, extent) in enumerate(zip(tiles.origins, tiles.extents, strict=True)):
        needed = tiles.shape[axis] if tiles.unchecked[axis] else 1
        if axis == sparse:
            if (within := tiles.within(axis)) is None:
                continue
            rows = within.reshape(len(within), -1)
            bad = ~np.atleast_1d(rows.all(1) if tiles.unchecked[axis] else rows.any(1))
        else:
            # Advanced indexing pads at both ends.
            least = 0 if sparse is None or tiles.unchecked[axis] else 1 - tiles.shape[axis]
            if lowest(origin) >= least and lowest(extent - origin) >= needed:
                continue
            bad = np.atleast_1d((origin < least) | (extent - origin < needed))
        if not bad.any():
            continue
        starts = (o[:, 0] if np.ndim(o) > 1 else o for o in tiles.origins)
        lane, base, end, *origins = first(bad, tiles.base, extent, *starts)
        message = "the tile lies wholly outside its array"
        if 0 <= origins[axis] < end:
            message = "the tile crosses the end of its array, and check_bounds is off"
            origins[axis] = end
        buffer = tiles.memory.owner(base)
        if base != buffer.address or end not in buffer.shape:
            message += f", a slice of length {end} along axis {tiles.view.axes[axis]}"
        yield Violation(message, lane, buffer, tuple(_in_array_order(tiles, origins)))


def _in_array_order(tiles: Tiles, values: Sequence[Any]) -> list[Any]:
    return [values[tiles.view.axes.index(axis)] for axis in range(len(values))]


def _place(
    buffer: Buffer, base: Number, slices: list[_Slice], lanes: Array | None
) -> tuple[list[Number], Number, list[_Limit]]:
    """The index at which a view begins, what is left over in a gap, and its slices' limits."""
    offset = (base - buffer.address) // buffer.itemsize
    shifts: list[Number] = [0] * len(buffer.shape)
    limits = []
    for whole in slices:
        start, length = of_lanes(whole.start, lanes), of_lanes(whole.length, lanes)
        axis = lowest(whole.axis)
        limits.append(_Limit(axis, shifts[axis], length))
        shifts[axis], offset = shifts[axis] + start, offset - start * buffer.strides[axis]
    corner, rest = buffer.indices(offset)
    return [a + b for a, b in zip(corner, shifts, strict=True)], rest, limits


def _slices_past_parents(tiles: Tiles, slices: list[_Slice]) -> Iterator[Violation]:
    for buffer, lanes in tiles.memory.owners(np.atleast_1d(tiles.base)):
        if (tiles.is_whole(buffer) and not slices) or not _has_its_layout(tiles, buffer, lanes):
            continue
        corner, rest, limits = _place(buffer, of_lanes(tiles.base, lanes), slices, lanes)
        extents = [of_lanes(extent, lanes) for extent in _in_array_order(tiles, tiles.extents)]
        past = rest != 0
        for start, extent, size in zip(corner, extents, buffer.shape, strict=True):
            past = past | (start < 0) | (start + extent > size)
        for axis, shift, length in limits:
            past = past | (shift < 0) | (shift + extents[axis] > length)
        if highest(past * 1):
            pairs = zip(corner, extents, strict=True)
            last = (np.where(start < 0, start, start + extent - 1) for start, extent in pairs)
            lane, *element = first(np.atleast_1d(past), *last)
            lane = lane if lanes is None else int(lanes[lane])
            yield Violation("the slice reaches past its parent", lane, buffer, tuple(element))


def _of_indices(
    touch: Touch, base: Array, indices: list[Array], mask: Array | None, slices: list[_Slice]
) -> Iterator[Violation]:
    """An index past the end of a row or of a slice may still land in the array's memory."""
    buffer, lanes, rank = touch.buffer, touch.lanes, indices[0].ndim
    bases = number(of_lanes(base.reshape(len(base), -1)[:, 0], lanes))
    if buffer.interleaved and np.any(bases != buffer.address):
        return

    def spread(value: Number) -> Array:
        return np.reshape(value, (-1, *[1] * (rank - 1)))

    corner, _, limits = _place(buffer, bases, slices, lanes)
    own = [of_lanes(index, lanes) for index in indices]
    whole = [index + spread(start) for index, start in zip(own, corner, strict=True)]
    checks = [("array", index, size) for index, size in zip(whole, buffer.shape, strict=True)]
    checks += [("slice", own[axis] + spread(shift), spread(n)) for axis, shift, n in limits]
    checks += [("slice", index, np.iinfo(np.int64).max) for index in own if slices]
    for what, index, size in checks:
        outside = (index < 0) | (index >= size)
        if (outside := outside if mask is None else outside & of_lanes(mask, lanes)).any():
            lane, *element = first(outside, *whole)
            message = f"an unchecked index lies outside its {what}"
            yield Violation(message, touch.lane(lane), buffer, tuple(element))
