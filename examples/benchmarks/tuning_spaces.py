"""Four kernels, each with a search space that holds slow configurations as well as fast ones."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cuda.tile as ct

from tilekit import Config, tile_kernel

sys.path.insert(0, str(Path(__file__).parent.parent))
import attention
import matmul

Int = ct.Constant[int]


@tile_kernel
def softmax(x, out, ROWS: Int, TILE: Int):
    row, steps = ct.bid(0), ct.cdiv(x.shape[1], TILE)
    peak = ct.full((ROWS, 1), -math.inf, ct.float32)
    total = ct.zeros((ROWS, 1), ct.float32)
    for step in range(steps):
        values = ct.load(x, (row, step), (ROWS, TILE), padding_mode=ct.PaddingMode.NEG_INF)
        new_peak = ct.maximum(peak, ct.max(values, axis=1, keepdims=True))
        total *= ct.exp(peak - new_peak)
        total += ct.sum(ct.exp(values - new_peak), axis=1, keepdims=True)
        peak = new_peak
    for step in range(steps):
        values = ct.load(x, (row, step), (ROWS, TILE))
        ct.store(out, (row, step), ct.exp(values - peak) * (1 / total))


@tile_kernel
def rms_norm(x, weight, out, ROWS: Int, TILE: Int):
    row, steps = ct.bid(0), ct.cdiv(x.shape[1], TILE)
    squares = ct.zeros((ROWS, TILE), ct.float32)
    for step in range(steps):
        values = ct.load(x, (row, step), (ROWS, TILE), padding_mode=ct.PaddingMode.ZERO)
        squares += values.astype(ct.float32) * values.astype(ct.float32)
    scale = ct.rsqrt(ct.sum(squares, axis=1, keepdims=True) / x.shape[1] + 1e-6)
    for step in range(steps):
        values = ct.load(x, (row, step), (ROWS, TILE)).astype(ct.float32)
        gain = ct.load(weight, (step,), (TILE,)).astype(ct.float32)
        ct.store(out, (row, step), (values * scale * gain).astype(out.dtype))


class Workload(NamedTuple):
    kernel: Callable
    grid: Callable
    configs: list
    arrays: dict
    """By parameter: the shape and the dtype."""
    scalars: dict

    def arguments(self, make):
        return {name: make(*array) for name, array in self.arrays.items()} | self.scalars


def by_rows(args):
    return (ct.cdiv(args["x"].shape[0], args["ROWS"]),)


ROW_CONFIGS = Config.product(ROWS=[1, 4, 16], TILE=[64, 256, 1024, 4096], occupancy=[1, 2, 4, 8])
WORKLOADS = {
    "matmul": Workload(
        matmul.matmul_kernel,
        matmul.grid,
        Config.product(
            BM=[16, 64, 128, 256], BN=[32, 128, 256], BK=[32, 64], num_worker_warps=[4, 8]
        ),
        dict.fromkeys(["a", "b", "out"], ((4096, 4096), "bfloat16")),
        {},
    ),
    "attention": Workload(
        attention.attention_kernel,
        attention.grid,
        Config.product(
            BM=[16, 64, 128, 256], BN=[32, 64, 128], occupancy=[1, 2], num_worker_warps=[4, 8]
        ),
        dict.fromkeys(["q", "k", "v", "out"], ((32, 4096, 128), "float16")),
        {"scale": 128**-0.5, "DEPTH": 128},
    ),
    "softmax": Workload(
        softmax, by_rows, ROW_CONFIGS, dict.fromkeys(["x", "out"], ((8192, 4096), "float32")), {}
    ),
    "RMS norm": Workload(
        rms_norm,
        by_rows,
        ROW_CONFIGS,
        {
            "x": ((8192, 4096), "bfloat16"),
            "weight": ((4096,), "bfloat16"),
            "out": ((8192, 4096), "bfloat16"),
        },
        {},
    ),
}
