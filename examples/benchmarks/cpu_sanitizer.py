"""The sanitizer's time and memory on kernels whose blocks share data, at two sizes.

python cpu_sanitizer.py
"""

import time
from functools import partial

import cuda.tile as ct
import numpy as np

import tilekit
from cpu_measuring import mebibytes, milliseconds


@tilekit.tile_kernel
def last_block_reduces(partials, tickets, out):
    ct.store(partials, (ct.bid(0),), 1)
    if ct.atomic_add(tickets, 0, 1) == ct.num_blocks(0) - 1:
        total = 0
        for i in range(ct.cdiv(ct.num_blocks(0), 64)):
            total += ct.sum(ct.load(partials, (i,), (64,), padding_mode=ct.PaddingMode.ZERO))
        ct.store(out, (0,), total)


@tilekit.tile_kernel
def histogram(x, bins):
    ct.atomic_add(bins, ct.load(x, (ct.bid(0),), (1024,)), 1)


@tilekit.tile_kernel
def lock(held, total):
    while ct.atomic_cas(held, 0, 0, 1) != 0:
        pass
    ct.store(total, (0,), ct.load(total, (0,), ()) + 1)
    ct.atomic_xchg(held, 0, 0)


@tilekit.tile_kernel
def chain(flags, sums):
    """Each block waits for the one before, and reads what the first one wrote."""
    i, value = ct.bid(0), 1
    if i > 0:
        while ct.atomic_add(flags, i - 1, 0) == 0:
            pass
        value = ct.load(sums, (i - 1,), ()) + ct.load(sums, (0,), ())
    ct.store(sums, (i,), value)
    ct.atomic_xchg(flags, i, 1)


@tilekit.tile_kernel
def list_items(arrays):
    array, i = arrays[ct.bid(0)], ct.arange(64, dtype=ct.int32)
    ct.scatter(array, i, ct.gather(array, i) + 1)


def zeros(*sizes):
    return [np.zeros(size, np.int32) for size in sizes]


def samples(blocks):
    return np.random.default_rng(0).integers(0, 1 << 16, blocks * 1024, np.int32)


WORKLOADS = [
    (last_block_reduces, 20_000, lambda n: zeros(n, 1, 1)),
    (histogram, 1024, lambda n: [samples(n), *zeros(1 << 16)]),
    (lock, 256, lambda n: zeros(1, 1)),
    (chain, 256, lambda n: zeros(n, n)),
    (list_items, 200, lambda n: [zeros(*[64] * n)]),
]


def with_new_arrays(kernel, blocks, arguments):
    return partial(kernel[blocks], *arguments(blocks))


def seconds(new_launch):
    """A launch changes its arrays, so each gets new ones."""
    return min(milliseconds(new_launch(), 1, time.process_time) for _ in range(2)) / 1e3


def main():
    for kernel, size, arguments in WORKLOADS:
        for blocks in (size, 10 * size):
            new_launch = partial(with_new_arrays, kernel, blocks, arguments)
            plain = seconds(new_launch)
            with tilekit.sanitize():
                checked, memory = seconds(new_launch), mebibytes(new_launch())
            print(
                f"{kernel.__name__:18} {blocks:7} blocks: {plain:.3f} s unchecked,"
                f" {checked:.3f} s and {memory:.1f} MiB sanitized"
            )


if __name__ == "__main__":
    main()
