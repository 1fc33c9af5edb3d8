"""Accesses through tiles of pointers: gather, scatter, atomics and raw memory."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ...ir.elements import Array
from .footprint import Footprint, conjunction
from .space import Memory

_SHORTEST_ROW, _SMALLEST_TILE = 8, 256


class _Rows(NamedTuple):
    windows: Array
    starts: Array
    active: Array | None
    columns: slice


class Pointers(Footprint):
    """Offsets come as terms to add, and the mask as factors, so that rows can be recognised."""

    def __init__(
        self,
        memory: Memory,
        shape: tuple[int, ...],
        base: Array,
        terms: list[Array],
        masks: list[Array],
    ) -> None:
        self.memory, self.shape = memory, shape
        self.base, self.terms, self.masks = base, terms, masks

    def addresses(self) -> tuple[Array, Array]:
        offsets = reduce(np.add, self.terms) if self.terms else np.zeros_like(self.base)
        return self.base, offsets.astype(np.int64, copy=False)

    def mask(self) -> Array | None:
        return conjunction(*self.masks)

    def read(self, padding: Array, undefined: Array) -> Array:
        if (rows := self._rows()) is None:
            return super().read(padding, undefined)
        windows, starts, active, columns = rows
        if active is None and windows.shape[1] == self.shape[-1]:
            return windows[starts]
        lanes = max(len(starts), padding.shape[0] if padding.ndim else 1)
        tile = np.empty((lanes, *self.shape), windows.dtype)
        tile[...] = padding
        if active is None:
            tile[..., columns] = windows[starts]
        else:
            active = np.broadcast_to(active, tile.shape[:-1])
            tile[active, columns] = windows[np.broadcast_to(starts, active.shape)[active]]
        return tile

    def write(self, tile: Array) -> None:
        if (rows := self._rows()) is None:
            return super().write(tile)
        windows, starts, active, columns = rows
        shape = (max(len(starts), len(tile)), *self.shape)
        starts, tile = np.broadcast_to(starts, shape[:-1]), np.broadcast_to(tile, shape)
        if active is None:
            windows[starts] = tile[..., columns]
        else:
            active = np.broadcast_to(active, shape[:-1])
            windows[starts[active]] = tile[active, columns]
        return None

    def _rows(self) -> _Rows | None:
        """None unless the tile is contiguous rows of one buffer, all cut to the same columns."""
        length = self.shape[-1] if self.shape else 1
        along = [term for term in self.terms if term.shape[-1] > 1]
        if length < _SHORTEST_ROW or len(along) != 1 or self.base.size > 1:
            return None
        if max(map(len, self.terms)) * np.prod(self.shape) < _SMALLEST_TILE:
            return None
        columns = _run_of(conjunction(*(m for m in self.masks if m.shape[-1] > 1)), length)
        if not columns or not (np.diff(along[0]) == 1).all():
            return None
        buffer, width = self.memory.owner(self.base.item()), columns.stop - columns.start
        starts: Array = reduce(np.add, [term[..., 0] for term in self.terms])
        may_wrap = starts.max() > np.iinfo(starts.dtype).max - length
        if may_wrap or buffer.has_gaps or buffer.span < width:
            return None
        first = (self.base.item() - buffer.address) // buffer.itemsize + columns.start
        starts, active = starts + np.int64(first), None
        if (mask := conjunction(*(m for m in self.masks if m.shape[-1] == 1))) is not None:
            starts, active = np.broadcast_arrays(starts, mask[..., 0])
        used = starts if active is None else starts[active]
        if used.size and (used.min() < 0 or used.max() > buffer.span - width):
            return None
        return _Rows(buffer.windows((width,), (1,), width - 1), starts, active, columns)


def _run_of(mask: Array | None, length: int) -> slice | None:
    """The columns that a mask keeps, if they are neighbours and the same in every row."""
    if mask is None:
        return slice(0, length)
    if mask.size > length or not len(kept := np.flatnonzero(mask)):
        return None
    return slice(kept[0], kept[-1] + 1) if kept[-1] - kept[0] == len(kept) - 1 else None
