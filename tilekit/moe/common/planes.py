"""Plane order: the order of a row's columns in which packed 4-bit weights reach the tensor cores.

A 32-bit word of weights unpacks into four planes, each a pair of 16-bit values that lay four
columns apart. A thread unpacks the four words of one run of 32 columns, which share a scale, and
four threads hold a period of 128. So that no weight changes threads, the input is reordered:

    32 * run + 8 * word + 4 * half + plane   goes to   32 * plane + 8 * word + 2 * run + half

Such rows are padded with zeros to whole periods.
"""

import cuda.tile as ct

from .addressing import indices

PERIOD, RUN = 128, 32


def padded(columns: int) -> int:
    return -(-columns // PERIOD) * PERIOD


def store_in_planes(out: ct.Array, rows: ct.Tile, tile: int, values: ct.Tile, N: int) -> None:
    """Stores a tile that is narrower than a period, in rows whose padded length is `N`."""
    (height, WIDTH), starts = values.shape, rows.astype(ct.int64) * N
    if WIDTH >= RUN:
        PAIRS = 2 * WIDTH // RUN
        start = tile // (PERIOD // WIDTH) * PERIOD + tile % (PERIOD // WIDTH) * PAIRS
        column = start + indices(0, 16)[None, :, None] * 8 + indices(0, PAIRS)[None, None, :]
        own = in_planes(values).reshape((height, 16, PAIRS))
        out.get_raw_memory().store_offset(starts[:, None, None] + column, own)
    else:
        c = indices(tile * WIDTH, WIDTH)[None, :]
        column = c // PERIOD * PERIOD + c % 4 * 32 + c // 8 % 4 * 8 + c // RUN % 4 * 2 + c // 4 % 2
        out.get_raw_memory().store_offset(starts[:, None] + column, values)


def in_planes(values: ct.Tile) -> ct.Tile:
    """A tile of whole periods, or of some runs of one."""
    height, WIDTH = values.shape
    RUNS = min(WIDTH, PERIOD) // RUN
    parts = values.reshape((height * WIDTH // (RUNS * RUN), RUNS, 4, 2, 4))
    return ct.permute(parts, (0, 4, 2, 1, 3)).reshape((height, WIDTH))
