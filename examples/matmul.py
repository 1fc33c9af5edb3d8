"""A bf16 matmul with a float32 accumulator, for sizes that are no multiples of the tile."""

import cuda.tile as ct
import numpy as np
from ml_dtypes import bfloat16

from each_backend import on_each_backend
from tilekit import Config, autotune, tile_kernel

ZERO = ct.PaddingMode.ZERO


@tile_kernel
def matmul_kernel(a, b, out, BM: ct.Constant[int], BN: ct.Constant[int], BK: ct.Constant[int]):
    m, n = ct.bid(0), ct.bid(1)
    acc = ct.zeros((BM, BN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], BK)):
        # Zero padding makes the ragged end of K add nothing. The store clips M and N.
        left = ct.load(a, (m, k), (BM, BK), padding_mode=ZERO)
        right = ct.load(b, (k, n), (BK, BN), padding_mode=ZERO)
        acc = ct.mma(left, right, acc)
    ct.store(out, (m, n), acc.astype(out.dtype))


CONFIGS = Config.product(
    BM=[128, 64, 256], BN=[128, 256, 64], BK=[64, 128], occupancy=[1, 2], num_worker_warps=[4, 8]
)
tuned_kernel = autotune(CONFIGS)(matmul_kernel)


def grid(args):
    rows, columns = args["out"].shape
    return ct.cdiv(rows, args["BM"]), ct.cdiv(columns, args["BN"])


def matmul(a, b, out):
    """A GPU tunes at the first call of each size. A CPU runs the first configuration."""
    tuned_kernel[grid](a, b, out)


def launch_for(a, b, out, tile=(128, 128, 64)):
    """The untuned kernel, its grid and its arguments."""
    return matmul_kernel, grid({"out": out, "BM": tile[0], "BN": tile[1]}), (a, b, out, *tile)


def check():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(bfloat16) for shape in ((200, 150), (150, 130)))
    out = np.empty((200, 130), bfloat16)
    matmul(a, b, out)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(out.astype(np.float64), exact, rtol=2**-8, atol=1e-4)


if __name__ == "__main__":
    on_each_backend(check)
