"""Softmax along rows of any length, one row to a block."""

import cuda.tile as ct
import numpy as np

from each_backend import on_each_backend
from tilekit import tile_kernel


@tile_kernel(occupancy=4)
def softmax_kernel(x, out, WIDTH: ct.Constant[int]):
    row = ct.bid(0)
    # Padding with -inf leaves the maximum alone and adds nothing to the sum.
    values = ct.load(x, (row, 0), (1, WIDTH), padding_mode=ct.PaddingMode.NEG_INF)
    weights = ct.exp(values - ct.max(values, axis=1, keepdims=True))
    ct.store(out, (row, 0), weights / ct.sum(weights, axis=1, keepdims=True))


def launch_for(x, out):
    """The kernel, its grid and its arguments."""
    rows, columns = x.shape
    return softmax_kernel, (rows,), (x, out, 1 << (columns - 1).bit_length())


def expected(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def check():
    x = np.random.default_rng(0).standard_normal((37, 1000), np.float32)
    out = np.empty_like(x)
    kernel, grid, args = launch_for(x, out)
    kernel[grid](*args)
    np.testing.assert_allclose(out, expected(x), rtol=1e-5)


if __name__ == "__main__":
    on_each_backend(check)
