"""Small kernels that several test files use."""

import cuda.tile as ct
import numpy as np

from tilekit import tile_kernel

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


def add_body(a, b, out, TILE: Int = 16):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (TILE,)) + ct.load(b, (i,), (TILE,)))


def new_add(**options):
    """A kernel with nothing compiled yet."""
    return tile_kernel(add_body, **options)


def vectors(length=32, dtype=np.float32):
    a = np.arange(length).astype(dtype)
    return a, a * 2, np.zeros_like(a)


@tile_kernel
def copy2d(x, out, ROWS: Int = 4, COLUMNS: Int = 4):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, ct.load(x, index, (ROWS, COLUMNS)))


@tile_kernel
def sum_list(arrays, out):
    total = ct.zeros((16,), out.dtype)
    for position in range(len(arrays)):
        total += ct.load(arrays[position], (ct.bid(0),), (16,), padding_mode=ZERO)
    ct.store(out, (ct.bid(0),), total)
