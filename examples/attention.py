"""Causal attention with an online softmax, for any sequence length."""

import math

import cuda.tile as ct
import numpy as np

from each_backend import on_each_backend
from tilekit import tile_kernel

ZERO = ct.PaddingMode.ZERO


@tile_kernel
def attention_kernel(q, k, v, out, scale, TILE: ct.Constant[int], DEPTH: ct.Constant[int]):
    m, head = ct.bid(0), ct.bid(1)
    shape = (1, TILE, DEPTH)
    queries = ct.load(q, (head, m, 0), shape, padding_mode=ZERO).reshape((TILE, DEPTH))
    positions = ct.arange(TILE, dtype=ct.int32)
    peak = ct.full((TILE, 1), -math.inf, ct.float32)
    total = ct.zeros((TILE, 1), ct.float32)
    acc = ct.zeros((TILE, DEPTH), ct.float32)
    for n in range(m + 1):
        keys = ct.load(k, (head, n, 0), shape, padding_mode=ZERO).reshape((TILE, DEPTH))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((TILE, TILE), ct.float32)) * scale
        if n == m:
            scores = ct.where(positions[:, None] >= positions[None, :], scores, -math.inf)
        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True))
        weights = ct.exp(scores - new_peak)
        decay = ct.exp(peak - new_peak)
        total = total * decay + ct.sum(weights, axis=1, keepdims=True)
        values = ct.load(v, (head, n, 0), shape, padding_mode=ZERO).reshape((TILE, DEPTH))
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
        peak = new_peak
    ct.store(out, (head, m, 0), (acc / total).astype(out.dtype).reshape(shape))


def launch_for(q, k, v, out, tile=64):
    """The kernel, its grid and its arguments. Arrays are [heads, length, depth]."""
    heads, length, depth = q.shape
    return (
        attention_kernel,
        (ct.cdiv(length, tile), heads),
        (q, k, v, out, depth**-0.5, tile, depth),
    )


def expected(q, k, v):
    q, k, v = (array.astype(np.float32) for array in (q, k, v))
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ v


def check():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, 64)).astype(np.float16)
    out = np.empty_like(q)
    kernel, grid, args = launch_for(q, k, v, out)
    kernel[grid](*args)
    np.testing.assert_allclose(out, expected(q, k, v), atol=3e-3)


if __name__ == "__main__":
    on_each_backend(check)
