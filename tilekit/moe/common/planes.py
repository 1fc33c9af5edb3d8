"""Plane order: the order of a row's columns in which packed 4-bit weights reach the tensor cores.

A 32-bit word of weights unpacks into four planes, each a pair of 16-bit values that lay four
columns apart. A thread unpacks the words of one run of columns, and four threads hold a period.
So that no weight changes threads, the input is reordered. With runs of `R` columns,

    R * run + 8 * word + 4 * half + plane   goes to   R * plane + 8 * word + 2 * run + half

Such rows are padded with zeros to a multiple of the longest period.
"""

import cuda.tile as ct

from .addressing import indices

LONGEST_PERIOD = 128
_MOST_ROWS_OF_LONG_PERIODS = 64


def period(block_rows: int) -> int:
    """Long runs need fewer scales. But a gated tile gives 64 columns, and a full block of those
    is much faster to store if they are a whole period."""
    return LONGEST_PERIOD if block_rows <= _MOST_ROWS_OF_LONG_PERIODS else LONGEST_PERIOD // 2


def padded(columns: int) -> int:
    return -(-columns // LONGEST_PERIOD) * LONGEST_PERIOD


def store_in_planes(
    out: ct.Array, rows: ct.Tile, tile: int, values: ct.Tile, N: int, PERIOD: int
) -> None:
    """Stores a tile that is narrower than a period, in rows whose padded length is `N`."""
    (height, WIDTH), starts, RUN = values.shape, rows.astype(ct.int64) * N, PERIOD // 4
    if WIDTH >= RUN:
        PAIRS = 2 * WIDTH // RUN
        start = tile // (PERIOD // WIDTH) * PERIOD + tile % (PERIOD // WIDTH) * PAIRS
        column = start + indices(0, RUN // 2)[None, :, None] * 8 + indices(0, PAIRS)[None, None, :]
        own = in_planes(values, PERIOD).reshape((height, RUN // 2, PAIRS))
        out.get_raw_memory().store_offset(starts[:, None, None] + column, own)
    else:
        c = indices(tile * WIDTH, WIDTH)[None, :]
        plane, word, run, half = c % 4, c % RUN // 8, c // RUN % 4, c // 4 % 2
        column = c // PERIOD * PERIOD + RUN * plane + 8 * word + 2 * run + half
        out.get_raw_memory().store_offset(starts[:, None] + column, values)


def in_planes(values: ct.Tile, PERIOD: int) -> ct.Tile:
    """A tile of whole periods, or of some runs of one."""
    (height, WIDTH), RUN = values.shape, PERIOD // 4
    RUNS = min(WIDTH, PERIOD) // RUN
    parts = values.reshape((height * WIDTH // (RUNS * RUN), RUNS, RUN // 8, 2, 4))
    return ct.permute(parts, (0, 4, 2, 1, 3)).reshape((height, WIDTH))
