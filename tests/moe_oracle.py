"""Plain NumPy versions of the MoE calls, in float64."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32).astype(bfloat16)


def matmul(rows, weights, ids, route_weights=None):
    """`rows` has one row for each route."""
    ids = ids.ravel().astype(np.int64)
    result = np.zeros((len(ids), weights.shape[1]))
    for expert in np.unique(ids[(ids >= 0) & (ids < len(weights))]):
        own = ids == expert
        result[own] = rows[own].astype(float) @ weights[expert].astype(float).T
        if route_weights is not None:
            result[own] *= route_weights.reshape(-1, 1)[own]
    return result


def layer(x, gate_up, down, ids, route_weights, rounded=lambda rows: rows):
    gate, up = np.split(matmul(rounded(x).repeat(ids.shape[1], 0), gate_up, ids), 2, axis=1)
    rows = matmul(rounded(gate / (1 + np.exp(-gate)) * up), down, ids, route_weights)
    return rows.reshape(*ids.shape, down.shape[1]).sum(axis=1)


def assert_rounds_to(result, exact):
    """One rounding to bf16, after a float32 sum."""
    assert result.dtype == bfloat16
    slack = 1e-5 * np.abs(exact).max(initial=0)
    np.testing.assert_allclose(result.astype(float), exact, rtol=2**-8, atol=slack)


def assert_layer_close(result, exact):
    """Three roundings to bf16 lie between input and output."""
    error = np.linalg.norm(np.asarray(result, float) - exact)
    assert error <= 3 * 2**-9 * np.linalg.norm(exact)


def dequantised(weights):
    """The float64 weights that an Fp8Weights of NumPy arrays stands for."""
    (_, n, k), scales = weights.values.shape, weights.scales.astype(float)
    if scales.ndim == 3:
        scales = scales.repeat(128, 1).repeat(128, 2)[:, :n, :k]
    return weights.values.astype(float) * scales.reshape(*scales.shape, *[1] * (3 - scales.ndim))


def through_fp8(rows):
    """Rounds each 128 of a row to FP8, under a scale that brings their largest to 448."""
    result, rows = np.zeros(rows.shape), rows.astype(np.float32)
    for start in range(0, rows.shape[1], 128):
        group = rows[:, start : start + 128]
        scale = np.maximum(abs(group).max(axis=1, keepdims=True) / np.float32(448), 2.0**-126)
        values = (group * (1 / scale)).clip(-448, 448).astype(float8_e4m3fn)
        result[:, start : start + 128] = values.astype(float) * scale
    return result
