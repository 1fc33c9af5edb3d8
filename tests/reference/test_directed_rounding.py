"""Rounding toward zero, down and up, against exact rationals."""

import math
import operator
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from hardware.cases import kernel_from

MODES = ("RZ", "RM", "RP")
OPERATIONS = {
    "ct.add(a, b, rounding_mode={0})": lambda a, b, c: a + b,
    "ct.sub(a, b, rounding_mode={0})": lambda a, b, c: a - b,
    "ct.mul(a, b, rounding_mode={0})": lambda a, b, c: a * b,
    "ct.truediv(a, b, rounding_mode={0})": lambda a, b, c: a / b,
    "ct.add(ct.mul(a, b, rounding_mode={0}), c, rounding_mode={0})": lambda a, b, c: a * b + c,
}


def in_each_mode(expression, x, dtype=None, tile=(256,)):
    """The rows of `x` are a, b and c. The result has a row for each mode."""
    lines = [
        f"{name} = ct.load(x, ({row}, ct.bid(0)), {(1, *tile) if tile else ()})"
        for row, name in enumerate("abc")
    ] + [
        f"ct.store(out, ({row}, ct.bid(0)), {expression.format(f'R.{mode}')})"
        for row, mode in enumerate(MODES)
    ]
    kernel = kernel_from("def kernel(x, out):\n    " + "\n    ".join(lines))
    kernel[-(-x.shape[1] // math.prod(tile))](x, out := np.zeros(x.shape, dtype or x.dtype))
    return out


def finite_operands(dtype):
    """Ordinary numbers, ties, sums that cancel, and results that overflow or underflow."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ordinary, cancelling = rng.standard_normal((2, 3, 200)).astype(dtype)
    cancelling[2] = -cancelling[0] * cancelling[1]
    short = 1 + rng.integers(-2, 3, (3, 200)) * 2.0 ** -rng.choice([2, info.nmant], (3, 200))
    short *= rng.choice([-1, 1, info.epsneg, -(info.eps**3)], (3, 200))
    edges = [info.max, -info.max, info.tiny, -3 * info.smallest_subnormal, 0.1, -3, info.tiny**0.5]
    parts = [ordinary, cancelling, short, np.array(list(product(edges, repeat=3))).T]
    return np.ascontiguousarray(np.hstack(parts), dtype)


def assert_enclosed(exact, results, power=1):
    """The results are the floats on either side, or all the same if one is exact."""
    toward_zero, down, up = results
    low, high = (float(v) if np.isinf(v) else Fraction(float(v)) ** power for v in (down, up))
    with np.errstate(all="ignore"):
        is_tight = up == np.nextafter(down, down.dtype.type(np.inf))
    assert low == exact == high or (low < exact < high and is_tight)
    assert toward_zero == (down if exact > 0 else up)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", OPERATIONS)
def test_arithmetic_gives_the_floats_on_either_side(expression, dtype):
    x = finite_operands(dtype)
    for operands, results in zip(x.T.tolist(), in_each_mode(expression, x).T, strict=True):
        assert_enclosed(OPERATIONS[expression](*map(Fraction, operands)), results)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_root_gives_the_floats_on_either_side(dtype):
    x = np.abs(finite_operands(dtype))
    roots = in_each_mode("ct.sqrt(a, rounding_mode={0})", x)
    for square, results in zip(x[0].tolist(), roots.T, strict=True):
        assert_enclosed(Fraction(square), results, power=2)


@pytest.mark.parametrize("tile", [(), (256,)])
def test_a_cast_to_float32_gives_the_floats_on_either_side(tile):
    x = finite_operands(np.float64)
    casts = in_each_mode("ct.astype(a, ct.float32, rounding_mode={0})", x, np.float32, tile)
    for value, results in zip(x[0].tolist(), casts.T, strict=True):
        assert_enclosed(Fraction(value), results)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_terms_that_cancel_are_negative_only_when_rounding_down(dtype):
    x = np.array([[1.5, 0.0, -0.0], [-1.5, 0.0, -0.0], [0, 0, 0]], dtype)
    sums = in_each_mode("ct.add(a, b, rounding_mode={0})", x)
    assert not sums.any()
    assert np.signbit(sums).tolist() == [[0, 0, 1], [1, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["add", "mul", "truediv"])
def test_infinities_nan_and_zeros_need_no_rounding(name, dtype):
    x = np.array(list(product([np.inf, -np.inf, np.nan, 0, -2], repeat=3)), dtype).T.copy()
    with np.errstate(all="ignore"):
        expected = getattr(operator, name)(x[0], x[1])
    for results in in_each_mode(f"ct.{name}(a, b, rounding_mode={{0}})", x):
        np.testing.assert_array_equal(results, expected)
