"""The reference backend beside NumPy on many kinds of kernel, and its growth with the work."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import statistics
import sys
import time
from functools import partial

import cuda.tile as ct
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from cpu_measuring import best_in_turns, milliseconds, normal, rng
from tilekit import exact_mma, tile_kernel

Int, ZERO = ct.Constant[int], ct.PaddingMode.ZERO


def tile(array):
    return ct.load(array, (ct.bid(0),), (1024,))


def row(array, padding=ZERO):
    return ct.load(array, (ct.bid(0), 0), (1, 1024), padding_mode=padding)


@tile_kernel
def scatter_add(index, values, out):
    ct.atomic_add(out, tile(index), tile(values))


@tile_kernel
def histogram(index, out):
    ct.atomic_add(out, tile(index), 1)


@tile_kernel
def argmax(x, out):
    ct.store(out, (ct.bid(0),), ct.argmax(row(x), axis=1))


@tile_kernel
def argmax_padded_with_nan(x, out):
    ct.store(out, (ct.bid(0),), ct.argmax(row(x, ct.PaddingMode.NAN), axis=1))


@tile_kernel
def scaled_sum(x, y, out):
    ct.store(out, (ct.bid(0),), tile(x) * 2.5 + tile(y))


@tile_kernel
def fused(x, out):
    a = tile(x)
    ct.store(out, (ct.bid(0),), a * a + a)


@tile_kernel
def sum_rounded_up(x, y, out):
    ct.store(out, (ct.bid(0),), ct.add(tile(x), tile(y), rounding_mode=ct.RoundingMode.RP))


@tile_kernel
def quotient_rounded_up(x, y, out):
    ct.store(out, (ct.bid(0),), ct.truediv(tile(x), tile(y), rounding_mode=ct.RoundingMode.RP))


@tile_kernel
def cast(x, out):
    ct.store(out, (ct.bid(0),), tile(x).astype(out.dtype))


@tile_kernel
def scan(x, out):
    ct.store(out, (ct.bid(0), 0), ct.cumsum(row(x), axis=1))


@tile_kernel
def softmax(x, out):
    values = row(x, ct.PaddingMode.NEG_INF)
    weights = ct.exp(values - ct.max(values, axis=1, keepdims=True))
    ct.store(out, (ct.bid(0), 0), weights / ct.sum(weights, axis=1, keepdims=True))


@tile_kernel
def gather_rows(table, index, out):
    rows, columns = ct.load(index, (ct.bid(0),), (16,)), ct.arange(256, dtype=ct.int32)
    ct.store(out, (ct.bid(0), 0), ct.gather(table, (rows[:, None], columns[None, :])))


@tile_kernel
def k_loop(a, b, out):
    m, n, acc = ct.bid(0), ct.bid(1), ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 32):
        acc = ct.mma(ct.load(a, (m, k), (64, 32)), ct.load(b, (k, n), (32, 64)), acc)
    ct.store(out, (m, n), acc.astype(out.dtype))


def kinds():
    """For each: a name, the launch, and the same work in plain NumPy."""
    size = 1 << 21
    blocks, index = size // 1024, rng.integers(0, 64, size, np.int32)
    for dtype in (np.float16, bfloat16):
        values, out = normal(dtype, size // 8), np.zeros(64, dtype)
        yield (
            f"{out.dtype} atomics, repeated indices",
            lambda: scatter_add[blocks // 8](index, values, out),
            lambda: np.add.at(out, index[: size // 8], values),
        )
    counts = np.zeros(64, np.int32)
    yield "histogram", lambda: histogram[blocks](index, counts), lambda: np.bincount(index)
    x, found = normal(np.float32, blocks, 1024), np.zeros(blocks, np.int32)
    yield "argmax", lambda: argmax[blocks](x, found), lambda: x.argmax(1)
    for dtype in (np.float32, bfloat16, np.float64):
        a, out = rng.standard_normal((2, size)).astype(dtype)
        yield f"a * a + a in {a.dtype}", lambda: fused[blocks](a, out), lambda: a * a + a
        b = np.flip(a).copy()
        yield (
            f"a * 2.5 + b in {a.dtype}",
            lambda: scaled_sum[blocks](a, b, out),
            lambda: a * dtype(2.5) + b,
        )
    for dtype in (np.float32, np.float64):
        a, b, out = rng.standard_normal((3, size)).astype(dtype)
        for sign, kernel, plain in (
            ("+", sum_rounded_up, np.add),
            ("/", quotient_rounded_up, np.divide),
        ):
            launch = partial(kernel[blocks], a, b, out)
            yield f"a {sign} b in {a.dtype}, rounded up", launch, partial(plain, a, b)
    small, flat = np.zeros(size, float8_e4m3fn), x.ravel()
    yield "cast to fp8", lambda: cast[blocks](flat, small), lambda: flat.astype(small.dtype)
    halves, sums = normal(np.float16, 2, blocks, 1024)
    yield "float16 scan", lambda: scan[blocks](halves, sums), lambda: halves.cumsum(1)
    ragged, out = normal(np.float32, 2, blocks, 1000)
    yield (
        "argmax of rows padded with NaN",
        lambda: argmax_padded_with_nan[blocks](ragged, found),
        lambda: ragged.argmax(1),
    )

    def plain_softmax():
        weights = np.exp(ragged - ragged.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    yield "* softmax of ragged rows", lambda: softmax[blocks](ragged, out), plain_softmax
    table, rows = normal(np.float32, 2, 16384, 256)
    chosen = rng.integers(0, 16384, 16384, np.int32)
    yield "* row gather", lambda: gather_rows[1024](table, chosen, rows), lambda: table[chosen]
    a, b, out = normal(bfloat16, 3, 1024, 1024)
    yield (
        "* bfloat16 K loop",
        lambda: k_loop[16, 16](a, b, out),
        lambda: (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16),
    )


@tile_kernel
def each_item(arrays):
    array, lanes = arrays[ct.bid(0)], ct.arange(64, dtype=ct.int32)
    ct.scatter(array, lanes, ct.gather(array, lanes) + 1)


def unrolled(x, out, STEPS: Int):
    offset, total = ct.arange(8, dtype=ct.int64), ct.zeros((8,), ct.int32)
    mask = offset >= 0
    for _ in ct.static_iter(range(STEPS)):
        total += x.get_raw_memory().load_offset(offset, mask=mask)
        offset, mask = offset + 1, mask & mask & (offset < x.shape[0])
    ct.store(out, (0,), total)


def branching(out, STEPS: Int):
    total = ct.bid(0)
    for step in ct.static_iter(range(STEPS)):
        if (total + step) % 3 == 0:
            total += 7
    ct.store(out, (ct.bid(0),), total)


@tile_kernel
def barrier(arrived):
    ct.atomic_add(arrived, 0, 1)
    while ct.atomic_add(arrived, 0, 0) < ct.num_blocks(0):
        pass


@tile_kernel
def counted_lock(lock, count):
    tries = 0
    while ct.atomic_cas(lock, 0, 0, 1) == 1 and tries < 10**9:
        tries += 1
    ct.store(count, (0,), ct.load(count, (0,), ()) + 1)
    ct.atomic_xchg(lock, 0, 0)


@tile_kernel
def backward_chain(flags):
    while ct.atomic_add(flags, ct.bid(0) + 1, 0) == 0:
        pass
    ct.atomic_xchg(flags, ct.bid(0), 1)


def zeros(length):
    return np.zeros(length, np.int32)


GROWTH = {  # the smaller size, and the work at a size; unrolled kernels are compiled anew
    "blocks": (2000, lambda n: fused[n](*np.ones((2, n * 1024), np.int32))),
    "list length": (500, lambda n: each_item[n]([zeros(64) for _ in range(n)])),
    "unrolled steps": (50, lambda n: tile_kernel(unrolled)[1](zeros(999), zeros(8), n)),
    "branches": (30, lambda n: tile_kernel(branching)[64](zeros(64), n)),
    "blocks at a barrier": (5000, lambda n: barrier[n](zeros(1))),
    "blocks at a lock that counts": (300, lambda n: counted_lock[n](zeros(1), zeros(1))),
    "blocks that wait for the next": (300, lambda n: backward_chain[n](np.int32([0] * n + [1]))),
}


def main(wanted=""):
    starred, in_turns = [], partial(best_in_turns, turns=4, repeats=2, clock=time.process_time)
    for name, *runs in kinds():
        if wanted in name:
            ours, plain = in_turns(runs)
            starred += [ours / plain] * name.startswith("*")
            print(f"{name:36} {ours:7.1f} ms, NumPy {plain:6.1f}, ratio {ours / plain:5.1f}")
    if starred:
        print(f"* geometric mean {statistics.geometric_mean(starred):.1f}")
    for dtype in (bfloat16, float8_e4m3fn, np.float32) if wanted in "exact_mma" else ():
        with exact_mma("sm_90"):
            ours = milliseconds(
                partial(k_loop[4, 4], *normal(dtype, 3, 256, 256)), 3, time.process_time
            )
        print(f"{f'exact_mma, 256^3 {np.dtype(dtype)}':36} {ours:7.1f} ms")
    for name, (size, work) in GROWTH.items():
        if wanted in name:
            small, large = in_turns([partial(work, n) for n in (size, 10 * size)])
            print(f"{name:36} {small:7.1f} ms at {size}, and {large / small:.1f} times that at 10x")


if __name__ == "__main__":
    main(*sys.argv[1:])
