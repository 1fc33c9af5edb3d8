"""Draws which block touched each element of an array, as a PNG."""

import math
import struct
import zlib
from typing import NamedTuple

import numpy as np

UNTOUCHED, OVERLAP, SHARED_READ = (255, 255, 255), (220, 30, 30), (90, 90, 100)
BLOCKS = (
    (78, 121, 167), (89, 161, 79), (237, 201, 72), (176, 122, 161), (118, 183, 178),
    (160, 203, 232), (156, 117, 95), (140, 209, 125), (73, 152, 148), (212, 166, 200),
    (182, 153, 45),
)  # fmt: skip
"""A prime number of colours, so that neighbours differ along both axes of most grids."""
_LONGEST_SIDE, _LONGEST_ROW = 384, 128


class Picture(NamedTuple):
    png: bytes
    width: int
    height: int
    untouched: int
    shared: int
    note: str


def draw(owners: np.ndarray, verb: str) -> Picture:
    """`owners` holds 0 where no block went, -1 where several did, and else a block plus one."""
    untouched, shared = int(np.count_nonzero(owners == 0)), int(np.count_nonzero(owners < 0))
    notes = []
    if owners.ndim < 2:
        width = min(owners.size, max(_LONGEST_ROW, 1 << math.isqrt(owners.size).bit_length()))
        owners = np.pad(owners.ravel(), (0, -owners.size % width), "edge").reshape(-1, width)
        notes += [f"{width} elements to a row"] * (len(owners) > 1)
    grid = owners.reshape(-1, owners.shape[-1])
    starts = [np.arange(0, size, -(-size // _LONGEST_SIDE)) for size in grid.shape]

    def anywhere(mask: np.ndarray) -> np.ndarray:
        """One gap or overlap marks its whole pixel, so that shrinking cannot hide it."""
        return np.logical_or.reduceat(np.logical_or.reduceat(mask, starts[0]), starts[1], axis=1)

    pixels = np.array(BLOCKS, np.uint8)[(grid[np.ix_(*starts)] - 1) % len(BLOCKS)]
    if verb == "written" or untouched == owners.size:
        pixels[anywhere(grid == 0)] = UNTOUCHED
    else:  # scattered reads would vanish among their gaps
        pixels[~anywhere(grid != 0)] = UNTOUCHED
    pixels[anywhere(grid < 0)] = OVERLAP if verb == "written" else SHARED_READ
    height, width = pixels.shape[:2]
    notes += ["shrunk"] * ((height, width) != grid.shape)
    return Picture(_png(pixels), width, height, untouched, shared, ", ".join(notes))


def _png(pixels: np.ndarray) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with filter 0
    header = chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(rows.tobytes()))
        + chunk(b"IEND", b"")
    )
