"""Accesses through tile views. Whole tiles are copied through strided windows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import TileView
from ...ir.elements import Array
from .footprint import Footprint, conjunction
from .space import RANGE_BITS, Buffer, Memory

Number = Any
"""A Python int where every lane agrees, which is faster than NumPy; else an int64 array."""
Piece = tuple[Any, Array, Number]
"""Where in the tiles a piece goes, the windows that hold it, and which of those windows."""


def number(tile: Array) -> Number:
    return tile.item() if tile.size == 1 else tile.astype(np.int64)


def lowest(value: Number) -> int:
    return value if type(value) is int else int(value.flat[value.argmin()])


def highest(value: Number) -> int:
    return value if type(value) is int else int(value.flat[value.argmax()])


class Tiles(Footprint):
    """One tile for each lane. Extents, strides and origins are in the order of the tile's axes."""

    def __init__(
        self, memory: Memory, view: TileView, unchecked: Sequence[bool], operands: Sequence[Array]
    ) -> None:
        rank = len(view.tile)
        self.memory, self.view, self.shape, self.unchecked = memory, view, view.tile, unchecked
        self.batch = max(map(len, operands))
        self.base, *numbers = map(number, operands)
        self.extents, self.strides = numbers[:rank], numbers[rank : 2 * rank]
        self.origins = [i * step for i, step in zip(numbers[2 * rank :], view.steps, strict=True)]

    def _lanes(self, value: Number) -> Array:
        return np.asarray(value, np.int64).reshape(-1, *[1] * len(self.shape))

    def positions(self, axis: int) -> Array:
        """The array index of each element along one axis of the tile."""
        length, origin = self.shape[axis], self.origins[axis]
        layout = [length if other == axis else 1 for other in range(len(self.shape))]
        if axis != self.view.sparse_axis:
            return self._lanes(origin) + np.arange(length).reshape(layout)
        origin = np.atleast_2d(origin)
        return np.broadcast_to(origin, (len(origin), length)).reshape(-1, *layout)

    def within(self, axis: int) -> Array | None:
        origin, extent = self.origins[axis], self.extents[axis]
        if axis != self.view.sparse_axis and (
            lowest(origin) >= 0 and lowest(extent - origin) >= self.shape[axis]
        ):
            return None
        positions = self.positions(axis)
        return conjunction((positions >= 0) & (positions < self._lanes(extent)))

    def is_whole(self, buffer: Buffer) -> bool:
        """Whether the view is the argument itself, not a slice of it."""
        return (
            _uniform((self.base, *self.extents, *self.strides))
            and self.base == buffer.address
            and sorted(zip(self.extents, self.strides, strict=True))
            == sorted(zip(buffer.shape, buffer.strides, strict=True))
        )

    def addresses(self) -> tuple[Array, Array]:
        offsets = self._lanes(0)
        for axis, stride in enumerate(self.strides):
            offsets = offsets + self.positions(axis) * self._lanes(stride)
        return self._lanes(self.base), offsets

    def mask(self) -> Array | None:
        checked = (axis for axis, unchecked in enumerate(self.unchecked) if not unchecked)
        return conjunction(*map(self.within, checked))

    def read(self, padding: Array, undefined: Array) -> Array:
        if (tile := _whole_tile(self)) is not None:
            self.may_have_padded = False
            return self._kept(tile)
        rows = self._as_rows()
        if (pieces := _pieces(rows)) is None:
            return super().read(padding, undefined)
        if len(pieces) == 1 and pieces[0][0] is None:
            self.may_have_padded = False
            _, windows, starts = pieces[0]
            tile = windows[selection := _as_slice(starts)]
            tile = self._kept(tile) if type(selection) is slice else tile
        else:
            tile = np.full((rows.batch, *rows.shape), padding)
            for place, windows, starts in pieces:
                tile[place] = windows[starts]
        if rows is self:
            return tile
        axis = self.view.sparse_axis
        assert axis is not None
        tile = np.broadcast_to(tile, (rows.batch, *rows.shape))
        return tile.reshape(self.batch, -1, *rows.shape).swapaxes(1, axis + 2)[:, 0]

    def _kept(self, view: Array) -> Array:
        """A view must not change under a later store, nor slow down what is done with it."""
        is_constant = self.memory.owner(lowest(self.base)).is_constant
        return view if is_constant and view.strides[-1] == view.itemsize else view.copy()

    def write(self, tile: Array) -> None:
        self.batch = max(self.batch, len(tile))
        if (window := _whole_tile(self)) is not None:
            window[...] = tile
            return None
        rows = self._as_rows()
        if (pieces := _pieces(rows)) is None:
            return super().write(tile)
        if tile.shape != (self.batch, *self.shape):
            tile = np.broadcast_to(tile, (self.batch, *self.shape))
        if (axis := self.view.sparse_axis) is not None:
            tile = tile[:, None].swapaxes(1, axis + 2).reshape(-1, *rows.shape)
        for place, windows, starts in pieces:
            part = tile if place is None else tile[place]
            selection = _as_slice(starts)
            one_tile = type(selection) is slice and selection.step is None
            windows[selection] = part[-1] if one_tile else part
        return None

    def _as_rows(self) -> "Tiles":
        """A gather-scatter access as a dense one, with a lane for each of its sparse indices."""
        axis = self.view.sparse_axis
        if axis is None:
            return self
        count = self.shape[axis]

        def spread(value: Number) -> Number:
            if type(value) is int:
                return value
            return np.broadcast_to(value.reshape(len(value), -1), (self.batch, count)).ravel()

        rows = object.__new__(Tiles)
        rows.memory, rows.unchecked, rows.batch = self.memory, self.unchecked, self.batch * count
        rows.shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        rows.base = spread(self.base)
        rows.extents, rows.strides, rows.origins = (
            list(map(spread, values)) for values in (self.extents, self.strides, self.origins)
        )
        return rows


def _whole_tile(tiles: Tiles) -> Array | None:
    """The one tile of all lanes, if it lies inside a dense array. Small launches do little else."""
    if tiles.batch > 1 or tiles.view.sparse_axis is not None:
        return None
    buffer = tiles.memory.owner(tiles.base)
    start, reach = (tiles.base - buffer.address) // buffer.itemsize, 0
    axes = zip(tiles.origins, tiles.shape, tiles.extents, tiles.strides, strict=True)
    for origin, length, extent, stride in axes:
        if origin < 0 or origin + length > extent or stride < 0:
            return None
        start, reach = start + origin * stride, reach + (length - 1) * stride
    if buffer.has_gaps or start < 0 or start + reach >= buffer.span:
        return None
    return buffer.window(start, tiles.shape, tiles.strides)


def _pieces(tiles: Tiles) -> list[Piece] | None:
    """Lanes sorted by buffer, strides and clipped shape. None if windows cannot serve."""
    start: Number = 0
    lengths = list(tiles.shape)
    own_extents = True
    for axis, origin in enumerate(tiles.origins):
        length, room = lengths[axis], tiles.extents[axis] - origin
        if lowest(origin) < 0:
            if length > 1 or tiles.unchecked[axis]:
                return None
            room = room * (origin >= 0)
        if lowest(room) < length:
            if tiles.unchecked[axis]:
                own_extents = False
            else:
                lengths[axis] = max(room, 0) if type(room) is int else room.clip(0, length)
        start = start + origin * tiles.strides[axis]

    traits: tuple[Number, ...] = (tiles.base >> RANGE_BITS, *tiles.strides, *lengths)
    kinds: dict[tuple[int, ...], Any] = {traits: slice(None)} if _uniform(traits) else {}
    if not kinds:
        kinds = defaultdict(list)
        columns = [[t] * tiles.batch if type(t) is int else t.tolist() for t in traits]
        for lane, kind in enumerate(zip(*columns, strict=True)):
            kinds[kind].append(lane)

    pieces: list[Piece] = []
    for kind, lanes in kinds.items():
        strides, shape = kind[1 : 1 + len(lengths)], kind[1 + len(lengths) :]
        if 0 in shape:
            continue
        buffer = tiles.memory.owner(kind[0] << RANGE_BITS)
        starts = start + (tiles.base - buffer.address) // buffer.itemsize
        if len(kinds) > 1 and type(starts) is not int:
            starts = starts[lanes]
        reach = sum([(length - 1) * stride for length, stride in zip(shape, strides, strict=True)])
        if min(strides) < 0 or lowest(starts) < 0 or highest(starts) + reach >= buffer.span:
            return None
        if buffer.has_gaps and not (own_extents and tiles.is_whole(buffer)):
            return None
        whole = len(kinds) == 1 and shape == tiles.shape
        place = None if whole else (lanes, *map(slice, shape))
        pieces.append((place, buffer.windows(shape, strides, reach), starts))
    return pieces


def _as_slice(starts: Number) -> slice | Array:
    """Evenly spaced starts as a slice, which NumPy need not copy. Equal ones as a slice of one."""
    if type(starts) is int:
        return slice(starts, starts + 1)
    first, last = starts.item(0), starts.item(-1)
    step = (last - first) // max(len(starts) - 1, 1)
    if step < 0 or (starts[1:] - starts[:-1] != step).any():
        return starts
    return slice(first, last + 1, step or None)


def _uniform(values: Sequence[Number]) -> bool:
    return np.ndarray not in map(type, values)
