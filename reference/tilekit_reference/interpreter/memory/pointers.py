"""Accesses through tiles of pointers: gather, scatter, atomics and raw memory."""

from functools import reduce

import numpy as np

from ...ir.elements import Array
from .footprint import Footprint, conjunction
from .space import Memory

_SHORTEST_ROW, _SMALLEST_TILE = 8, 256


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
        windows, starts, active = rows
        if active is None:
            return windows[starts]
        tile = np.empty(
            (max(len(starts), padding.shape[0] if padding.ndim else 1), *self.shape), windows.dtype
        )
        tile[...] = padding
        active = np.broadcast_to(active, tile.shape[:-1])
        tile[active] = windows[np.broadcast_to(starts, active.shape)[active]]
        return tile

    def write(self, tile: Array) -> None:
        if (rows := self._rows()) is None:
            return super().write(tile)
        windows, starts, active = rows
        shape = (max(len(starts), len(tile)), *self.shape)
        starts, tile = np.broadcast_to(starts, shape[:-1]), np.broadcast_to(tile, shape)
        if active is None:
            windows[starts] = tile
        else:
            active = np.broadcast_to(active, shape[:-1])
            windows[starts[active]] = tile[active]
        return None

    def _rows(self) -> tuple[Array, Array, Array | None] | None:
        """Windows, row starts and row mask, if the tile is whole contiguous rows of one buffer."""
        length = self.shape[-1] if self.shape else 1
        along = [term for term in self.terms if term.shape[-1] > 1]
        if length < _SHORTEST_ROW or len(along) != 1 or self.base.size > 1:
            return None
        if max(map(len, self.terms)) * np.prod(self.shape) < _SMALLEST_TILE:
            return None
        buffer, columns = self.memory.owner(self.base.item()), along[0]
        if buffer.has_gaps or buffer.span < length:
            return None
        mask = self.mask()
        if (mask is not None and mask.shape[-1] > 1) or not (np.diff(columns) == 1).all():
            return None
        first = np.int64((self.base.item() - buffer.address) // buffer.itemsize)
        starts: Array = reduce(np.add, [term[..., 0] for term in self.terms])
        if starts.max() > np.iinfo(starts.dtype).max - length:  # a row may wrap
            return None
        starts, active = starts + first, None
        if mask is not None:
            starts, active = np.broadcast_arrays(starts, mask[..., 0])
        used = starts if active is None else starts[active]
        if used.size and (used.min() < 0 or used.max() > buffer.span - length):
            return None
        return buffer.windows((length,), (1,), length - 1), starts, active
