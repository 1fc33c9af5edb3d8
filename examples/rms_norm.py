"""RMS norm along rows of any length, computed in float32."""

import cuda.tile as ct
import numpy as np

from each_backend import on_each_backend
from tilekit import tile_kernel

ZERO = ct.PaddingMode.ZERO


@tile_kernel(occupancy=4)
def rms_norm_kernel(x, weight, out, eps, WIDTH: ct.Constant[int]):
    row = ct.bid(0)
    values = ct.load(x, (row, 0), (1, WIDTH), padding_mode=ZERO).astype(ct.float32)
    scale = ct.rsqrt(ct.sum(values * values, axis=1, keepdims=True) / x.shape[1] + eps)
    gain = ct.load(weight, (0,), (WIDTH,)).astype(ct.float32)
    ct.store(out, (row, 0), (values * scale * gain).astype(out.dtype))


def launch_for(x, weight, out, eps=1e-6):
    """The kernel, its grid and its arguments."""
    rows, columns = x.shape
    return rms_norm_kernel, (rows,), (x, weight, out, eps, 1 << (columns - 1).bit_length())


def expected(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * weight


def check():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((37, 1000), np.float32), rng.random(1000, np.float32)
    out = np.empty_like(x)
    kernel, grid, args = launch_for(x, weight, out)
    kernel[grid](*args)
    np.testing.assert_allclose(out, expected(x, weight), rtol=1e-5)


if __name__ == "__main__":
    on_each_backend(check)
