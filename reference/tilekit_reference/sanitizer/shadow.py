"""Per-element records beside the arguments. Only the pages that are touched take memory."""

import math
import mmap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..interpreter.memory.space import Buffer
from ..ir.elements import Array

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def sparse_zeros(count: int) -> Array:
    """int64 zeros. NumPy would ask for huge pages, which a stray access fills 2 MiB at a time."""
    if count < 1 << 23 or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(count, np.int64)
    pages = mmap.mmap(-1, count * 8, mmap.MAP_PRIVATE | _NO_RESERVE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.int64)


def _start(buffer: Buffer) -> int:
    return buffer.flat.__array_interface__["data"][0]


def _end(buffer: Buffer) -> int:
    return _start(buffer) + buffer.flat.nbytes


class Shadow:
    """Shared by the arguments that overlap. A cell is the size of their smallest element."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.start = min(map(_start, buffers))
        self.cell_bytes = math.gcd(*(buffer.itemsize for buffer in buffers))
        count = (max(map(_end, buffers)) - self.start) // self.cell_bytes
        self.planes: dict[tuple[str, int], Array] = defaultdict(lambda: sparse_zeros(count))
        self._first_cells = {id(b): (_start(b) - self.start) // self.cell_bytes for b in buffers}

    def cells(self, buffer: Buffer, offsets: Array) -> list[Array]:
        """The cells of the elements: one array for each cell of an element."""
        width, first = buffer.itemsize // self.cell_bytes, self._first_cells[id(buffer)]
        if width == 1 and not first:
            return [offsets]
        return [offsets * width + (first + part) for part in range(width)]


def shadows(buffers: Sequence[Buffer], written: set[int]) -> dict[int, Shadow]:
    """By buffer address, for each buffer whose memory the kernel may write."""
    groups: list[list[Buffer]] = []
    end = 0
    for buffer in sorted((buffer for buffer in buffers if buffer.span), key=_start):
        if _start(buffer) >= end:
            groups.append([])
        groups[-1].append(buffer)
        end = max(end, _end(buffer))
    result: dict[int, Shadow] = {}
    for group in groups:
        if any(buffer.address in written for buffer in group):
            result.update(dict.fromkeys((buffer.address for buffer in group), Shadow(group)))
    return result
