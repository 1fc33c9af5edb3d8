"""The interpreter's fast ways give the bits of its general ones."""

from fractions import Fraction
from itertools import product

import cuda.tile as ct
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2

import tilekit
from hardware.cases import kernel_from
from tilekit import tile_kernel
from tilekit.testing.values import random_values


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same(a, b):
    with np.errstate(all="ignore"):
        is_nan = np.isnan(a.astype(float)) & np.isnan(b.astype(float))
    assert ((a.view(f"u{a.itemsize}") == b.view(f"u{b.itemsize}")) | is_nan).all()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.int32])
@pytest.mark.parametrize("is_read", [False, True])
def test_repeated_atomics_round_after_each_update(rng, dtype, is_read):
    update = "ct.atomic_add(out, ct.load(index, (0,), (512,)), ct.load(x, (0,), (512,)))"
    body = f"ct.store(found, (0,), {update})" if is_read else update
    index, x = rng.integers(0, 3, 512, np.int32), (rng.standard_normal(512) * 9).astype(dtype)
    out, found, expected = np.zeros(3, dtype), np.zeros_like(x), np.zeros(3, dtype)
    kernel_from(f"def kernel(index, x, out, found):\n    {body}\n")[1](index, x, out, found)
    for cell, value, old in zip(index, x, found, strict=True):
        assert old == expected[cell] or not is_read
        expected[cell] += value
    assert_same(out, expected)


def test_unread_float32_atomics_still_flush():
    @tile_kernel
    def add(x, out):
        ct.atomic_add(out, ct.zeros((2,), ct.int32), ct.load(x, (0,), (2,)))

    add[1](np.float32([1.5 * 2.0**-126, -(2.0**-126)]), out := np.zeros(1, np.float32))
    assert out == 0


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.uint8, np.int8])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_argmax_takes_the_first_and_skips_nan(rng, dtype, name):
    found = f"ct.{name}(ct.load(x, (0, 0), (32, 16)), 0)"
    kernel = kernel_from(f"def kernel(x, out):\n    ct.store(out, (0,), {found})\n")
    for finite in (True, False):
        x, out = random_values(rng, (32, 16), np.dtype(dtype), finite), np.zeros(16, np.int32)
        kernel[1](x, out)
        assert out.tolist() == getattr(np, f"nan{name}")(x.astype(float), 0).tolist()


@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2])
def test_large_casts_to_fp8_match_small_ones(rng, dtype):
    @tile_kernel
    def cast(x, out):
        ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (512,)).astype(out.dtype))

    ties = np.arange(1 << 13, dtype=np.uint32) << 19
    x = (ties + rng.integers(-1, 2, ties.shape).astype(np.uint32)).view(np.float32)
    large, small = np.zeros((2, len(x)), dtype)
    cast[len(x) // 512](x, large)
    for start in range(0, len(x), 512):
        cast[1](x[start:], small[start:])
    assert_same(large, small)


@tile_kernel
def fused(x, out):
    a, b, c = tuple(ct.load(x, (i, 0), (1, 1024)) for i in ct.static_iter(range(3)))
    ct.store(out, (0, 0), a * b + c)


def assert_rounded_once(x, out):
    """Each result of `fused` is the nearest float, and the even one on a tie."""
    for a, b, c, result in zip(*x.astype(float).tolist(), out[0], strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        near = [result, *(np.nextafter(result, out.dtype.type(end)) for end in (-np.inf, np.inf))]
        ranks = [(abs(exact - Fraction(float(v))), v.view(f"u{v.itemsize}") % 2) for v in near]
        assert ranks[0] == min(ranks)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_a_fused_multiply_add_is_nearest_beside_ties(rng, dtype):
    bits = finfo(dtype).nmant
    x = 1 + rng.integers(-4, 5, (3, 1024)) * 2.0 ** -rng.choice(
        [bits, bits // 2, bits - 1], (3, 1024)
    )
    x[0] *= 2.0 ** rng.choice([0, -bits - 1, -bits], 1024)
    fused[1](x := x.astype(dtype), out := np.zeros((1, 1024), dtype))
    assert_rounded_once(x, out)


@tile_kernel
def convert(x, out):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (1024,)).astype(out.dtype))


@pytest.mark.parametrize("finite", [True, False])
def test_large_conversions_of_every_float16_and_the_ties_between_them(finite):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)] if finite else halves
    convert[len(halves) // 1024](halves, wide := np.zeros(len(halves), np.float32))
    assert_same(wide, halves.astype(np.float32))
    with np.errstate(all="ignore"):
        ties = (wide + np.copysign(np.spacing(np.abs(halves)).astype(np.float32) / 2, wide)).clip(
            *((-65520, 65520) if finite else (-np.inf, np.inf))
        )
        for step in (-1, 0, 1):
            x = (ties.view(np.int32) + step).view(np.float32)
            convert[len(x) // 1024](x, narrow := np.zeros(len(x), np.float16))
            assert_same(narrow, x.astype(np.float16))


def test_int32_offsets_wrap_before_they_are_widened():
    @tile_kernel
    def rows(x, starts, out, first):
        offsets = ct.load(starts, (0,), (16,))[:, None] + (first + ct.arange(16, dtype=ct.int32))
        ct.store(out, (0, 0), x.get_raw_memory().load_offset(offsets))

    x, out = np.arange(256, dtype=np.float32), np.zeros((16, 16), np.float32)
    rows[1](x, np.int32(-(2**31) + 16 * np.arange(16)), out, -(2**31))
    assert out.ravel().tolist() == x.tolist()


@pytest.mark.parametrize("order", ["rows first", "columns first", "diagonal"])
@pytest.mark.parametrize("seed", [None, 1])
def test_blocks_that_share_factors(rng, order, seed):
    @tile_kernel
    def product(a, b, places, out):
        m, n = ct.load(places, (ct.bid(0), 0), ()), ct.load(places, (ct.bid(0), 1), ())
        acc, zero = ct.zeros((4, 8), ct.float32), ct.PaddingMode.ZERO
        for k in range(3):
            x = ct.load(a, (m, k), (4, 2), padding_mode=zero)
            acc = ct.mma(x, ct.load(b, (k, n), (2, 8), padding_mode=zero), acc)
        ct.store(out, (m, n), acc)

    a, b = (rng.integers(-9, 9, shape).astype(np.float16) for shape in ((38, 5), (5, 77)))
    places = np.argwhere(np.ones((10, 10))).astype(np.int32)
    places = {
        "rows first": places[:, ::-1].copy(),
        "diagonal": places[abs(np.diff(places)[:, 0]) < 2],
    }.get(order, places)
    with tilekit.schedule(seed):
        product[len(places)](a, b, places, out := np.full((38, 77), np.nan, np.float32))
    wanted = np.zeros((10, 10), bool)
    wanted[*places.T] = True
    assert_same(
        out,
        np.where(
            wanted.repeat(4, 0).repeat(8, 1)[:38, :77],
            (a @ b).astype(np.float32) + 0,
            np.float32(np.nan),
        ),
    )


@pytest.mark.parametrize("grid", [(37, 11, 2), (3, 100, 1), (300, 2, 1)])
def test_a_matmul_in_rectangles_runs_each_block_once(rng, grid):
    @tile_kernel
    def accumulate(a, b, out):
        m, n, z = ct.bid(0), ct.bid(1), ct.bid(2)
        acc = ct.load(out, (z, m, n), (1, 64, 64)).reshape((64, 64))
        acc = ct.mma(ct.load(a, (m, 0), (64, 2)), ct.load(b, (0, n), (2, 64)), acc)
        ct.store(out, (z, m, n), acc[None])

    a, b = (rng.integers(1, 9, (64 * count, 2)).astype(np.float32) for count in grid[:2])
    accumulate[grid](a, b.T, out := np.zeros((grid[2], len(a), len(b)), np.float32))
    assert (out == a @ b.T).all()


@pytest.mark.parametrize("first", [-3, 0, 5, 40])
@pytest.mark.parametrize("blocks", [8, 11])
def test_gathered_rows_that_stick_out_of_their_array(rng, first, blocks):
    @tile_kernel
    def shift(x, loaded, out, first):
        rows = ct.bid(0) * 4 + ct.arange(4, dtype=ct.int32)[:, None]
        columns = first + ct.arange(32, dtype=ct.int32)[None, :]
        tile = ct.gather(x, (rows, columns), padding_value=-1)
        ct.store(loaded, (ct.bid(0), 0), tile)
        ct.scatter(out, (rows, columns), tile + 1)

    x, loaded = rng.integers(0, 99, (38, 27), np.int32), np.zeros((4 * blocks, 32), np.int32)
    shift[blocks](x, loaded, out := np.zeros_like(x), first)
    padded = np.pad(x, 50, constant_values=-1)
    assert (loaded == padded[50 : 50 + len(loaded), 50 + first : 82 + first]).all()
    expected, reached = np.zeros_like(x), np.s_[: len(loaded), max(first, 0) : first + 32]
    expected[reached] = x[reached] + 1
    assert (out == expected).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("propagate", [False, True])
def test_argmax_where_only_some_rows_hold_nan(rng, axis, propagate):
    found = f"ct.argmax(ct.load(x, (ct.bid(0), 0), (16, 16)), {axis}, propagate_nan={propagate})"
    kernel = kernel_from(f"def kernel(x, out):\n    ct.store(out, (ct.bid(0),), {found})\n")
    x, out = rng.standard_normal((48, 16)).astype(bfloat16), np.zeros(48, np.int32)
    x[::5, 3] = x[7, 9] = np.nan
    kernel[3](x, out)
    find = np.argmax if propagate else np.nanargmax
    assert out.tolist() == find(x.astype(float).reshape(3, 16, 16), axis + 1).ravel().tolist()


ROWS_OF_EDGES = np.array([*product([np.nan, -np.inf, 0, np.inf], repeat=4)])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("name", "sign"), [("argmax", 1), ("argmin", -1)])
def test_argmax_ranks_nan_below_infinities(dtype, name, sign):
    found = f"ct.{name}(ct.load(x, (0, 0), (256, 4)), 1)"
    kernel = kernel_from(f"def kernel(x, out):\n    ct.store(out, (0,), {found})\n")
    kernel[1]((sign * ROWS_OF_EDGES).astype(dtype), out := np.zeros(256, np.int32))
    assert out.tolist() == np.nan_to_num(ROWS_OF_EDGES, nan=-2, neginf=-1).argmax(1).tolist()


def test_a_body_like_argmax_keeps_its_own_treatment_of_nan():
    def combine(left, right):
        return left if left[0] >= right[0] else right

    @tile_kernel
    def kernel(x, out):
        def keep_larger(a, i, b, j):
            wins = (a > b) | ((a == b) & (i < j))
            return ct.where(wins, a, b), ct.where(wins, i, j)

        values, indices = ct.load(x, (0, 0), (256, 4)), ct.arange(4, dtype=ct.int32)[None]
        ct.store(out, (0,), ct.reduce((values, indices), 1, keep_larger, (-1e30, 0))[1])

    kernel[1](ROWS_OF_EDGES.astype(np.float32), out := np.zeros(256, np.int32))
    for row, found in zip(ROWS_OF_EDGES, out, strict=True):
        a, b, c, d = zip(row, range(4), strict=True)
        assert found == combine(combine(a, b), combine(c, d))[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fused_multiply_add_with_short_factors(rng, dtype):
    # Many products are ties, which a tiny addend breaks and a zero does not.
    x = rng.standard_normal((3, 1024))
    x[1], x[2] = 2.5, x[2] * rng.choice([0, 1, 2.0**-60, 2.0**-120], 1024)
    x[:, :2] = [[-0.0, 0.0], [2.5, 2.5], [-0.0, -0.0]]
    fused[1](x := x.astype(dtype), out := np.zeros((1, 1024), dtype))
    assert np.signbit(out[0, :2]).tolist() == [True, False]
    assert_rounded_once(x, out)
