"""A GPU treats a signalling NaN as a quiet one. The C library under NumPy does not always."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

from hardware.cases import kernel_from

NAN = np.nan
DTYPES = [np.float16, bfloat16, np.float32, np.float64]


def signalling(values, dtype):
    array = np.array(values, dtype)
    bits = array.view(f"u{array.itemsize}")
    bits[np.isnan(values)] = np.array(np.inf, dtype).view(bits.dtype) + 1
    return array


def evaluate(expression, x, y, dtype=None):
    out = np.zeros(len(x), dtype or x.dtype)
    kernel_from(
        "def kernel(xs, ys, out):\n"
        f"    x, y = ct.load(xs, (0,), {x.shape}), ct.load(ys, (0,), {x.shape})\n"
        f"    ct.store(out, (0,), ct.broadcast_to({expression}, {x.shape}).astype(out.dtype))\n"
    )[1](x, y, out)
    with np.errstate(invalid="ignore"):
        return out.astype(float)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ct.max(x)", 9),
        ("ct.min(-x)", -9),
        ("ct.max(x, propagate_nan=True)", NAN),
        ("ct.argmax(x)", 0),
        ("ct.argmin(-x)", 0),
        ("ct.argmax(x, propagate_nan=True)", 1),
        ("ct.maximum(x, y)", [9, 0, 1, NAN]),
        ("ct.minimum(y, x)", [3, 0, 1, NAN]),
        ("ct.pow(x, y)", [729, 1, 1, NAN]),
    ],
)
def test_ops_that_pass_over_nan(dtype, expression, expected):
    x, y = signalling([9, NAN, 1, NAN], dtype), signalling([3, 0, NAN, NAN], dtype)
    assert_array_equal(evaluate(expression, x, y), np.array(expected, dtype).astype(float))


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", [*DTYPES, float8_e4m3fn, float8_e5m2])
@pytest.mark.parametrize("size", [4, 1 << 14])
def test_a_cast_keeps_a_nan_whose_only_bit_is_dropped(source, target, size):
    values = np.resize([NAN, 2], size)
    x = signalling(values, source)
    assert_array_equal(evaluate("x", x, x, target), values)
