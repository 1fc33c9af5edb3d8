"""The calls behind the files named *-v2.* and pickles-0.2.bin, which release 0.2 wrote."""

import cuda.tile as ct
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import tilekit
from tilekit import moe


@tilekit.tile_kernel
def fill(x, TILE: ct.Constant[int]):
    ct.store(x, (0,), ct.full((TILE,), TILE, x.dtype))


def ones(*shape, dtype=bfloat16):
    return np.ones(shape, dtype)


def route():
    return moe.MoeRouting(np.arange(80, dtype=np.int32).reshape(40, 2) % 4, 4)


def call_matmuls():
    halves = moe.Fp8Weights(ones(4, 32, 64, dtype=float8_e4m3fn), np.full((4, 32), 0.5, "f"))
    for weights, due in ((halves, 32), (ones(4, 64, 32).mT, 64)):
        rows = moe.routed_grouped_matmul(
            ones(40, 64), weights, route(), moe.MoeInputMode.TOKEN_ROWS
        )
        assert (rows == due).all()


def call_layer():
    down = moe.Fp8Weights.quantize(ones(4, 16, 32), "expert")
    _, scales = moe.topk_gating(ones(40, 4), 2, renormalize=True)
    options = {"activation": moe.Activation(interleaved=True, limit=32), "down_bias": ones(4, 16)}
    out = moe.expert_layer(ones(40, 64), ones(4, 64, 64), down, route(), scales, **options)
    assert (out == 32 * 32 * 32).all()


def objects():
    tuned = tilekit.autotune([{"TILE": 4}], key=["x"], rtol=0.1)(fill.replace_hints(occupancy=2))
    weights = moe.Fp8Weights(ones(4, 32, 64, dtype=float8_e4m3fn), np.full(4, 0.5, "f"))
    return fill.replace_hints(occupancy=3), tuned, route(), weights, moe.Activation(limit=7.0)
