"""Records beside the arguments' elements. Only the pages that are touched take memory."""

import math
import mmap
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..interpreter.memory.space import Buffer
from ..interpreter.memory.tiles import Tiles, highest, lowest
from ..ir.elements import Array

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_SMALLEST_TILE, _ELEMENTS_AT_A_TIME = 16, 1 << 18


def sparse_zeros(count: int, dtype: Any = np.int64) -> Array:
    """NumPy would ask for huge pages, which a stray access fills 2 MiB at a time."""
    size = count * np.dtype(dtype).itemsize
    if size < 1 << 26 or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(count, dtype)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype)


def start_of(buffer: Buffer) -> int:
    return buffer.flat.__array_interface__["data"][0]


def _end(buffer: Buffer) -> int:
    return start_of(buffer) + buffer.flat.nbytes


class _Tiling(NamedTuple):
    """A partition of an array into tiles that share no element. Axes are in the tiles' order."""

    first_cell: int
    width: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        return [-(-extent // size) for extent, size in zip(self.extents, self.tile, strict=True)]


class Shadow:
    """Shared by the arguments that overlap. A cell is the size of their smallest element.

    While every access goes through one partition of one array, a cell is a whole tile instead.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._start = start = min(map(start_of, buffers))
        self._cell_bytes = math.gcd(*(buffer.itemsize for buffer in buffers))
        self._count = (max(map(_end, buffers)) - start) // self._cell_bytes
        self._first_cells = {id(b): (start_of(b) - start) // self._cell_bytes for b in buffers}
        self._tiling: _Tiling | None = None
        self._is_fine = False
        self.planes: dict[tuple[str, int], Array] = {}

    def plane(self, name: str, number: int = 0) -> Array:
        if (name, number) not in self.planes:
            count = math.prod(self._tiling.counts) if self._tiling else self._count
            self.planes[name, number] = sparse_zeros(count)
        return self.planes[name, number]

    def cells(self, buffer: Buffer, offsets: Array) -> list[Array]:
        """The cells of the elements: one array for each cell of an element."""
        self._refine()
        width, first = buffer.itemsize // self._cell_bytes, self._first_cells[id(buffer)]
        if width == 1 and not first:
            return [offsets]
        return [offsets * width + (first + part) for part in range(width)]

    def has(self, kinds: Collection[str], addresses: Array) -> Array:
        """Whether the byte at each host address has had one of these kinds of access."""
        self._refine()
        cells = (addresses - self._start) // self._cell_bytes
        found = np.zeros(cells.shape, np.bool_)
        for (kind, _), plane in self.planes.items():
            found |= kind in kinds and plane.take(cells, mode="clip") != 0
        return found & (cells >= 0) & (cells < self._count)

    def tile_cells(self, buffer: Buffer, tiles: Tiles, lanes: int) -> Array | None:
        """The cell of each lane's tile, if cells can stay whole tiles."""
        if self._is_fine or not _is_partition(buffer, tiles):
            return None
        first, width = self._first_cells[id(buffer)], buffer.itemsize // self._cell_bytes
        tiling = _Tiling(first, width, tuple(tiles.extents), tuple(tiles.strides), tiles.shape)
        if self._tiling not in (None, tiling):
            return None
        cells = np.zeros(lanes, np.int64)
        for axis, (origin, count) in enumerate(zip(tiles.origins, tiling.counts, strict=True)):
            needed = tiles.shape[axis] if tiles.unchecked[axis] else 1
            if lowest(origin) < 0 or highest(origin) + needed > tiles.extents[axis]:
                return None
            cells = cells * count + origin // tiles.shape[axis]
        self._tiling = tiling
        return cells

    def _refine(self) -> None:
        """Gives each element the records of its tile."""
        tiling, self._tiling, self._is_fine = self._tiling, None, True
        if tiling is None:
            return
        inner = np.indices((1, *tiling.tile), sparse=True)[1:]
        step = max(1, _ELEMENTS_AT_A_TIME // math.prod(tiling.tile))
        for key, coarse in self.planes.items():
            self.planes[key] = fine = sparse_zeros(self._count)
            touched = np.flatnonzero(coarse)
            for start in range(0, len(touched), step):
                some = touched[start : start + step].reshape(-1, *[1] * len(inner))
                inside: Any = True
                offsets: Any = 0
                for axis, index in enumerate(np.unravel_index(some, tiling.counts)):
                    positions = index * tiling.tile[axis] + inner[axis]
                    inside = inside & (positions < tiling.extents[axis])
                    offsets = offsets + positions * tiling.strides[axis]
                cells = offsets[inside] * tiling.width + tiling.first_cell
                for part in range(tiling.width):
                    fine[cells + part] = np.broadcast_to(coarse[some], inside.shape)[inside]


def _is_partition(buffer: Buffer, tiles: Tiles) -> bool:
    return (
        tiles.view.sparse_axis is None
        and tiles.view.steps == tiles.shape
        and math.prod(tiles.shape) >= _SMALLEST_TILE
        and tiles.is_whole(buffer)
        and not buffer.interleaved
        and all(stride or n == 1 for stride, n in zip(buffer.strides, buffer.shape, strict=True))
    )


def shadows(buffers: Sequence[Buffer], written: set[int]) -> dict[int, Shadow]:
    """By buffer address, for each buffer whose memory the kernel may write."""
    groups: list[list[Buffer]] = []
    end = 0
    for buffer in sorted((buffer for buffer in buffers if buffer.span), key=start_of):
        if start_of(buffer) >= end:
            groups.append([])
        groups[-1].append(buffer)
        end = max(end, _end(buffer))
    result: dict[int, Shadow] = {}
    for group in groups:
        if any(buffer.address in written for buffer in group):
            result.update(dict.fromkeys((buffer.address for buffer in group), Shadow(group)))
    return result
