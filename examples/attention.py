"""Causal attention with an online softmax, for any sequence length."""

import math

import cuda.tile as ct
import numpy as np

from each_backend import on_each_backend
from tilekit import Config, autotune, tile_kernel

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO
LOG2_E = math.log2(math.e)


@tile_kernel
def attention_kernel(q, k, v, out, scale, DEPTH: Int, BM: Int, BN: Int):
    # The last rows have the most work, so they start first.
    m, head = ct.num_blocks(0) - 1 - ct.bid(0), ct.bid(1)
    queries = ct.load(q, (head, m, 0), (1, BM, DEPTH), padding_mode=ZERO).reshape((BM, DEPTH))
    rows = m * BM + ct.arange(BM, dtype=ct.int32)[:, None]
    scale = scale * LOG2_E
    peak = ct.full((BM, 1), -math.inf, ct.float32)
    total = ct.zeros((BM, 1), ct.float32)
    acc = ct.zeros((BM, DEPTH), ct.float32)
    diagonal = m * BM // BN
    for n in range(ct.cdiv(min((m + 1) * BM, k.shape[1]), BN)):
        keys = ct.load(k, (head, n, 0), (1, BN, DEPTH), padding_mode=ZERO).reshape((BN, DEPTH))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((BM, BN), ct.float32))
        if n >= diagonal:
            columns = n * BN + ct.arange(BN, dtype=ct.int32)[None, :]
            scores = ct.where(rows >= columns, scores, -math.inf)
        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * scale)
        weights = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * decay + ct.sum(weights, axis=1, keepdims=True)
        values = ct.load(v, (head, n, 0), (1, BN, DEPTH), padding_mode=ZERO).reshape((BN, DEPTH))
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
        peak = new_peak
    ct.store(out, (head, m, 0), (acc * (1 / total)).astype(out.dtype).reshape((1, BM, DEPTH)))


CONFIGS = Config.product(
    BM=[64, 128, 256], BN=[64, 128], occupancy=[1, 2, 3], num_worker_warps=[4, 8]
)
tuned_kernel = autotune(CONFIGS)(attention_kernel)


def grid(args):
    heads, length, _ = args["q"].shape
    return ct.cdiv(length, args["BM"]), heads


def attention(q, k, v, out):
    """Arrays are [heads, length, depth]. A GPU tunes at the first call of each size."""
    tuned_kernel[grid](q, k, v, out, q.shape[2] ** -0.5, q.shape[2])


def launch_for(q, k, v, out, tile=64):
    """The untuned kernel, its grid and its arguments."""
    depth = q.shape[2]
    args = q, k, v, out, depth**-0.5, depth, tile, tile
    return attention_kernel, grid({"q": q, "BM": tile}), args


def expected(q, k, v):
    q, k, v = (array.astype(np.float32) for array in (q, k, v))
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ v


def check():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, 64)).astype(np.float16)
    out = np.empty_like(q)
    attention(q, k, v, out)
    np.testing.assert_allclose(out, expected(q, k, v), atol=3e-3)


if __name__ == "__main__":
    on_each_backend(check)
