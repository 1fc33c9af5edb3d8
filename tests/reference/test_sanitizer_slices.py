"""Slices whose bounds the front end would drop, as a paged cache has them."""

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from tilekit import SanitizerError

PAGE = 8


def page_of(cache, page, AXIS):
    return cache.slice(AXIS, page * PAGE, page * PAGE + PAGE)


@tilekit.tile_kernel
def gather_from_page(cache, out, page, first):
    rows = first + ct.arange(4, dtype=ct.int32)
    ct.store(out, (0,), ct.gather(page_of(cache, page, 0), (rows, 0), check_bounds=False))


@tilekit.tile_kernel
def gather_from_constant_page(cache, out, PAGE_ID: ct.Constant[int], first):
    rows = first + ct.arange(4, dtype=ct.int32)
    ct.store(out, (0,), ct.gather(page_of(cache, PAGE_ID, 0), (rows, 0), check_bounds=False))


@tilekit.tile_kernel
def load_part_of_page(cache, out, page, first):
    part = page_of(cache, page, 0).slice(0, first, first + 4)
    ct.store(out, (0,), ct.load(part, (0, 0), (4, 1)).reshape((4,)))


@tilekit.tile_kernel
def gather_part_of_each_page(cache, out, page, first):
    for offset in ct.static_iter(range(2)):
        part = page_of(cache, page + 1 - offset, -2).slice(0, first, first + 4)
        ct.store(out, (0,), ct.gather(part, (ct.arange(4, dtype=ct.int32), 0), check_bounds=False))


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("page", [0, 2])
@pytest.mark.parametrize(
    "kernel",
    [gather_from_page, gather_from_constant_page, load_part_of_page, gather_part_of_each_page],
)
def test_an_access_stays_in_its_page(kernel, page, columns):
    cache, out = np.arange(40.0).repeat(columns).reshape(40, columns), np.zeros(4)
    with tilekit.sanitize():
        kernel[1](cache, out, page, 4)
        assert out.tolist() == [*range(page * PAGE + 4, page * PAGE + 8)]
        with pytest.raises(SanitizerError, match="out-of-bounds.*slice"):
            kernel[1](cache, out, page, 5)
    kernel[1](cache, out, page, 5)
    assert out[-1] == page * PAGE + 8


def test_a_slice_of_the_whole_array_is_still_past_a_smaller_parent():
    @tilekit.tile_kernel
    def widen(x, out, n):
        ct.store(out, (0,), ct.load(x.slice(0, 0, n).slice(0, 0, x.shape[0]), (0,), (8,)))

    with tilekit.sanitize():
        widen[1](np.ones(8), np.zeros(8), 8)
        with pytest.raises(SanitizerError, match="past its parent"):
            widen[1](np.ones(8), np.zeros(8), 7)
