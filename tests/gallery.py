"""Kernels with one planted bug each. With BUG false, each is its own mended twin.

python tests/gallery.py      prints the table of docs/sanitizer.md; it needs a GPU
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cuda.tile as ct
import numpy as np

import tilekit

Bug = ct.Constant[bool]
ZERO, UNDETERMINED = ct.PaddingMode.ZERO, ct.PaddingMode.UNDETERMINED
Order, Scope = ct.MemoryOrder, ct.MemoryScope
GALLERY = {}


class Exhibit(NamedTuple):
    kernel: tilekit.TileKernel
    kind: str
    grid: object
    arrays: tuple

    def launch(self, bug, move=np.copy):
        def moved(value):
            if isinstance(value, list):
                return [move(array) for array in value]
            return move(value) if isinstance(value, np.ndarray) else value

        self.kernel[self.grid](*map(moved, self.arrays), bug)

    def check(self, bug):
        with tilekit.sanitize(unwritten=self.kind == "unwritten"):
            self.launch(bug)


def planted(kind, grid, *arrays):
    def register(function):
        GALLERY[function.__name__] = Exhibit(tilekit.tile_kernel(function), kind, grid, arrays)

    return register


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def lanes(count):
    return ct.arange(count, dtype=ct.int32)


@planted("out-of-bounds", 2, ones(12), ones(12))
def unchecked_load_of_a_ragged_tile(x, out, BUG: Bug):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (8,), check_bounds=not BUG))


@planted("out-of-bounds", 2, ones(12))
def unchecked_store_of_a_ragged_tile(out, BUG: Bug):
    ct.store(out, (ct.bid(0),), ct.zeros((8,), ct.float32), check_bounds=not BUG)


@planted("out-of-bounds", 1, ones(8), ones(8))
def unchecked_gather_before_the_start(x, out, BUG: Bug):
    ct.store(out, (0,), ct.gather(x, lanes(8) - 1, check_bounds=not BUG))


@planted("out-of-bounds", 1, ones(8))
def unchecked_scatter_past_the_end(out, BUG: Bug):
    ct.scatter(out, lanes(8) + 1, 2.0, check_bounds=not BUG)


@planted("out-of-bounds", 1, ones(4, 6), ones(8))
def unchecked_gather_into_the_next_row(x, out, BUG: Bug):
    ct.store(out, (0,), ct.gather(x, (1, lanes(8)), check_bounds=not BUG))


@planted("out-of-bounds", 1, ints(0, 0, 0, 0))
def unchecked_atomic_past_the_end(counts, BUG: Bug):
    ct.atomic_add(counts, lanes(8), 1, check_bounds=not BUG)


@planted("out-of-bounds", 1, ones(6), ones(8))
def raw_load_without_a_mask(x, out, BUG: Bug):
    ct.store(out, (0,), x.get_raw_memory().load_offset(lanes(8), mask=lanes(8) < (8 if BUG else 6)))


@planted("out-of-bounds", 2, ones(16), ones(16))
def element_offset_as_tile_index(x, out, BUG: Bug):
    ct.store(
        out, (ct.bid(0),), ct.load(x, (ct.bid(0) * (8 if BUG else 1),), (8,), padding_mode=ZERO)
    )


@planted("out-of-bounds", (2, 1), ones(8, 4))
def swapped_block_ids(out, BUG: Bug):
    index = (ct.bid(1), ct.bid(0)) if BUG else (ct.bid(0), ct.bid(1))
    ct.store(out, index, ct.zeros((4, 4), ct.float32))


@planted("out-of-bounds", 1, ones(4, 6), ones(4, 4), 3)
def slice_past_its_parent(x, out, start, BUG: Bug):
    part = x.slice(1, start, start + 4 if BUG else min(start + 4, x.shape[1]))
    ct.store(out, (0, 0), ct.load(part, (0, 0), (2, 4), padding_mode=ZERO))


@planted("out-of-bounds", 2, ones(16), ones(16))
def extract_by_element_offset(x, out, BUG: Bug):
    i = ct.bid(0)
    ct.store(out, (i,), ct.extract(ct.load(x, (0,), (16,)), (i * 8 if BUG else i,), (8,)))


@planted("out-of-bounds", 3, [ones(8), ones(8)], ones(24))
def list_index_past_the_end(arrays, out, BUG: Bug):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(arrays[i if BUG else i % len(arrays)], (0,), (8,)))


@planted("out-of-bounds", 2, [ones(4, 6), ones(4, 6)], ones(2, 8))
def gather_into_the_next_row_of_a_list_item(arrays, out, BUG: Bug):
    tile = ct.gather(arrays[ct.bid(0)], (ct.bid(0), lanes(8)[None, :]), check_bounds=not BUG)
    ct.store(out, (ct.bid(0), 0), tile)


@planted("out-of-bounds", 1, ones(8, 8), 8)
def advanced_store_wholly_outside(out, n, BUG: Bug):
    columns = ct.Slice(n if BUG else n - 1, 8)
    ct.store_advanced_indexing(out, (lanes(8) - 1, columns), ct.zeros((8, 8), ct.float32))


@planted("out-of-bounds", 1, ones(16), ones(8), ints(2, 7))
def unchecked_gather_past_a_slice(x, out, ends, BUG: Bug):
    part = x.slice(0, ct.load(ends, (0,), ()), ct.load(ends, (1,), ()))
    ct.store(out, (0,), ct.gather(part, lanes(8), check_bounds=not BUG) / part.shape[0])


@planted("undefined-value", 1, ones(5), ones(1))
def padding_in_a_sum(x, out, BUG: Bug):
    ct.store(out, (0,), ct.sum(ct.load(x, (0,), (8,), padding_mode=UNDETERMINED if BUG else ZERO)))


@planted("undefined-value", 1, ones(5), ones(1))
def padding_in_a_maximum(x, out, BUG: Bug):
    tile = ct.load(x, (0,), (8,))
    ct.store(out, (0,), ct.max(tile if BUG else ct.where(lanes(8) < 5, tile, -np.inf)))


@planted("undefined-value", 1, ones(5), ones(1))
def padding_masked_by_multiplying(x, out, BUG: Bug):
    tile, valid = ct.load(x, (0,), (8,)), lanes(8) < x.shape[0]
    ct.store(out, (0,), ct.sum(tile * valid if BUG else ct.where(valid, tile, 0.0)))


@planted("undefined-value", 1, ones(10, 12), ones(12, 10), ones(10, 10))
def padding_along_k_in_a_matmul(a, b, out, BUG: Bug):
    left = ct.load(a, (0, 0), (16, 16), padding_mode=UNDETERMINED if BUG else ZERO)
    ct.store(out, (0, 0), left @ ct.load(b, (0, 0), (16, 16), padding_mode=ZERO))


@planted("undefined-value", 1, ones(5), ones(5))
def padding_in_a_reverse_scan(x, out, BUG: Bug):
    ct.store(out, (0,), ct.cumsum(ct.load(x, (0,), (8,)), reverse=BUG))


@planted("undefined-value", 1, ones(3, 4), ones(3, 4))
def padding_transposed_into_view(x, out, BUG: Bug):
    tile = ct.load(x, (0, 0), (4, 4))
    ct.store(out, (0, 0), tile.transpose() if BUG else tile)


@planted("undefined-value", 1, ints(2, 0, 1), ones(4))
def padding_as_a_scatter_index(indices, out, BUG: Bug):
    ct.scatter(out, ct.load(indices, (0,), (4,)), 0.0, mask=lanes(4) < (4 if BUG else 3))


@planted("undefined-value", 1, ints(1, 2, 3), ones(1))
def padding_in_a_branch(x, out, BUG: Bug):
    if ct.min(ct.load(x, (0,), (4,), padding_mode=UNDETERMINED if BUG else ZERO)) < 0:
        ct.store(out, (0,), 0.0)


@planted("undefined-value", 1, ints(4, 0, 2, 1), ints(0, 0, 0, 0))
def division_by_zero(x, out, BUG: Bug):
    divisor = ct.load(x, (0,), (4,))
    ct.store(out, (0,), 8 // divisor if BUG else ct.where(divisor != 0, 8 // divisor, 0))


@planted("undefined-value", 1, ints(1, 31, 32, 40), ints(0, 0, 0, 0))
def shift_past_the_width(counts, out, BUG: Bug):
    count = ct.load(counts, (0,), (4,))
    ct.store(out, (0,), 1 << count if BUG else ct.where(count < 32, 1 << count, 0))


@planted("race", 1, ints(0, 1, 1, 2), ones(4))
def duplicate_scatter_indices(indices, out, BUG: Bug):
    index = ct.load(indices, (0,), (4,))
    ct.scatter(out, index, (lanes(4) if BUG else index).astype(ct.float32))


@planted("race", 3, ints(0), ones(1), ones(1))
def relaxed_store_ends_a_release(flag, message, out, BUG: Bug):
    if ct.bid(0) == 0:
        ct.store(message, (0,), 7.0)
        ct.atomic_xchg(flag, 0, 1, memory_order=Order.RELEASE)
    else:
        while ct.atomic_add(flag, 0, 0, memory_order=Order.RELAXED) != ct.bid(0):
            pass
        if ct.bid(0) == 2:
            ct.atomic_add(flag, 0, 0, memory_order=Order.ACQUIRE)
            ct.store(out, (0,), ct.load(message, (0,), ()))
        elif BUG:
            ct.store(flag, (0,), 2, memory_order=Order.RELAXED, memory_scope=Scope.DEVICE)
        else:
            ct.atomic_add(flag, 0, 1, memory_order=Order.RELAXED)


@planted("race", 4, ints(0), ints(0), ints(0))
def atomic_added_after_the_ticket(tickets, total, out, BUG: Bug):
    if not BUG:
        ct.atomic_add(total, 0, 1)
    ticket = ct.atomic_add(tickets, 0, 1)
    if BUG:
        ct.atomic_add(total, 0, 1, memory_order=Order.RELEASE)
    if ticket == 3:
        ct.store(out, (0,), ct.load(total, (0,), ()))


@planted("race", 4, ones(32))
def every_block_stores_tile_zero(out, BUG: Bug):
    ct.store(out, (0 if BUG else ct.bid(0),), ct.full((8,), ct.bid(0), ct.float32))


@planted("race", 2, ones(16))
def overlapping_scatters(out, BUG: Bug):
    ct.scatter(out, ct.bid(0) * (7 if BUG else 8) + lanes(8), ct.bid(0) + 0.0)


@planted("race", 4, ints(0))
def counter_without_an_atomic(total, BUG: Bug):
    if BUG:
        ct.store(total, (0,), ct.load(total, (0,), ()) + 1)
    else:
        ct.atomic_add(total, 0, 1)


@planted("race", 4, ones(32), ones(32))
def stencil_in_place(x, out, BUG: Bug):
    index = ct.bid(0) * 8 + lanes(8)
    ct.scatter(x if BUG else out, index, ct.gather(x, index - 1) + ct.gather(x, index + 1))


@planted("race", 2, ints(0), ones(1), ones(1))
def flag_without_release(flag, message, out, BUG: Bug):
    if ct.bid(0) == 0:
        ct.store(message, (0,), 7.0)
        ct.atomic_xchg(flag, 0, 1, memory_order=Order.RELAXED if BUG else Order.RELEASE)
    else:
        while ct.atomic_add(flag, 0, 0, memory_order=Order.ACQUIRE) == 0:
            pass
        ct.store(out, (0,), ct.load(message, (0,), ()))


@planted("race", 4, ints(0), ints(0))
def lock_without_acquire(lock, total, BUG: Bug):
    while ct.atomic_cas(lock, 0, 0, 1, memory_order=Order.RELAXED if BUG else Order.ACQUIRE):
        pass
    ct.store(total, (0,), ct.load(total, (0,), ()) + 1)
    ct.atomic_xchg(lock, 0, 0, memory_order=Order.RELEASE)


@planted("race", 4, ints(0))
def atomic_of_block_scope(total, BUG: Bug):
    ct.atomic_add(total, 0, 1, memory_scope=Scope.BLOCK if BUG else Scope.DEVICE)


@planted("race", 4, ints(0), ones(4), ones(1))
def partial_stored_after_the_ticket(tickets, partials, out, BUG: Bug):
    if not BUG:
        ct.store(partials, (ct.bid(0),), 2.0)
    ticket = ct.atomic_add(tickets, 0, 1)
    if BUG:
        ct.store(partials, (ct.bid(0),), 2.0)
    if ticket == 3:
        ct.store(out, (0,), ct.sum(ct.load(partials, (0,), (4,))))


@planted("overflow", 3, ones(8), ones(24), 2**30)
def row_offset_in_int32(x, out, stride, BUG: Bug):
    row = ct.bid(0) if BUG else ct.bid(0).astype(ct.int64)
    ct.store(out, (ct.bid(0),), ct.gather(x, row * stride + lanes(8)))


@planted("overflow", 1, ones(256), ones(8))
def index_in_int8(x, out, BUG: Bug):
    index = ct.arange(8, dtype=ct.int8 if BUG else ct.int32) * 20
    ct.store(out, (0,), ct.gather(x, index))


@planted("overflow", 1, ones(8), 2**30)
def overflow_in_a_mask(out, n, BUG: Bug):
    wide = n if BUG else ct.astype(n, ct.int64)
    ct.scatter(out, lanes(8), 0.0, mask=2 * wide + lanes(8) < 8)


@planted("overflow", 1, ones(8), 2**16)
def overflow_in_a_trip_count(out, n, BUG: Bug):
    for i in range(min(n * n, 8) if BUG else min(n, 8)):
        ct.store(out, (i,), 0.0)


@planted("assumption", 1, ones(8), -1)
def step_that_counts_down(out, step, BUG: Bug):
    for i in range(7 if BUG else 0, -1 if BUG else 8, step if BUG else -step):
        ct.store(out, (i,), 0.0)


@planted("assumption", 1, ones(64), ones(8), 12)
def false_divisibility(x, out, start, BUG: Bug):
    start = ct.assume_divisible_by(start, 8 if BUG else 4)
    ct.store(out, (0,), ct.load(x.slice(0, start, 64), (0,), (8,)))


@planted("unwritten", 1, ones(20))
def floor_division_drops_the_tail(out, BUG: Bug):
    for i in range(out.shape[0] // 8 if BUG else ct.cdiv(out.shape[0], 8)):
        ct.store(out, (i,), ct.zeros((8,), ct.float32))


def compute_sanitizer_finds(name):
    found = []
    for tool in ("memcheck", "racecheck", "initcheck"):
        command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
        result = subprocess.run(
            [*command, sys.executable, __file__, name], capture_output=True, text=True
        )
        summary = re.search(r"SUMMARY: (\d+)", result.stdout)
        assert summary and "launching" in result.stdout, result.stdout + result.stderr
        found += [tool] * (summary[1] != "0")
        if found:
            break
    return found[0] if found else "missed"


def tilekit_finds(name):
    try:
        GALLERY[name].check(bug=True)
    except tilekit.SanitizerError as error:
        return error.finding.kind
    return "missed"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        # Each array is an allocation of its own, of exactly its size: memcheck's best case.
        held = []
        print("launching", flush=True)
        GALLERY[sys.argv[1]].launch(True, lambda x: held.append(tilekit.to_device(x)) or held[-1])
        tilekit.to_host(held[0])
    else:
        with ThreadPoolExecutor(14) as pool:
            for name, theirs in zip(
                GALLERY, pool.map(compute_sanitizer_finds, GALLERY), strict=True
            ):
                print(
                    f"| {name.replace('_', ' ')} | {tilekit_finds(name)} | {theirs} |", flush=True
                )
