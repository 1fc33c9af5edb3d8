"""Rounds a stack of weights to FP8, with a scale for each block, each channel or each expert."""

import math
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct

from ...core.backend import LARGEST_GRID_SIDE
from ...errors import ArgumentError
from ...kernel import tile_kernel
from ...ops.operation import Operation
from ...ops.plan import Plan, Spec
from ...ops.running import Request, Runner
from ..common import checks
from ..common.addressing import ZERO, Int
from . import dense
from .fp8_rounding import FP8, GROUP, scale_for

GRANULARITIES = ("block", "channel", "expert")
_WITHOUT_FP8 = ("sm_80", "sm_86", "sm_87", "sm_88")
_WEIGHT_ROWS = 32


def scales_shape(stack: tuple[int, ...], per: str) -> tuple[int, ...]:
    experts, n, k = stack
    if per == "block":
        return experts, -(-n // GROUP), -(-k // GROUP)
    return (experts, n) if per == "channel" else (experts,)


def require_fp8(plan: Plan, name: str) -> None:
    if (architecture := plan.machine.architecture) in _WITHOUT_FP8:
        raise ArgumentError(
            f"Argument `{name}` needs FP8, which cuTile does not have on {architecture}. Use"
            " bfloat16 or float16 weights there, or a GPU of sm_89 or newer."
        )


def check(weights: Any, per: Any) -> Request:
    if per not in GRANULARITIES:
        raise ArgumentError(f"Argument `per` is {per!r}. Pass 'block', 'channel' or 'expert'.")
    stack, views = dense.checked("weights", checks.stack("weights", weights))
    checks.count("len(weights)", stack.shape[0], LARGEST_GRID_SIDE)
    return Request(Quantize(stack.values, stack.transposed, per), 1, views)


quantize = Runner(check)


@dataclass(frozen=True)
class Quantize(Operation):
    name = "moe.quantize"
    weights: Spec
    transposed: bool
    per: str

    def fill(self, plan: Plan, tokens: int) -> None:
        require_fp8(plan, "weights")
        experts, n, k = self.weights.shape
        shape = scales_shape(self.weights.shape, self.per)[1:]
        stored = (experts, k, n) if self.transposed else (experts, n, k)
        plan.launch(
            quantize_weights,
            (-(-n // _WEIGHT_ROWS) if self.per == "channel" else math.prod(shape), experts),
            plan.array("weights", self.weights, *stored),
            plan.array("values", FP8, experts, n, k),
            plan.array("scales", "float32", experts, *shape),
            self.transposed,
            _WEIGHT_ROWS,
            1 + len(shape),
            early=False,
        )


@tile_kernel(do_not_specialize="scales")
def quantize_weights(
    weights: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    TRANSPOSED: ct.Constant[bool],
    ROWS: Int,
    RANK: Int,
) -> None:
    """A block has the weights of one scale, or with a scale for each row `ROWS` rows."""
    expert, (_, n, k) = ct.bid(1), values.shape
    top, left, down, across = 0, 0, ct.cdiv(n, ROWS), ct.cdiv(k, GROUP)
    if RANK == 3:
        top, left = ct.bid(0) // across * (GROUP // ROWS), ct.bid(0) % across
        down, across = min(GROUP // ROWS, down - top), 1
    elif RANK == 2:
        top, down = ct.bid(0), 1

    def index(step: int) -> tuple[int, int, int]:
        return expert, top + step // across, left + step % across

    def load(step: int) -> ct.Tile:
        order = (0, 2, 1) if TRANSPOSED else "C"
        own = ct.load(weights, index(step), (1, ROWS, GROUP), order=order, padding_mode=ZERO)
        return own.astype(ct.float32)

    largest = ct.zeros((1, ROWS, GROUP), ct.float32)
    for step in range(down * across):
        largest = max(largest, ct.abs(load(step)))
    if RANK == 2:
        scale = scale_for(ct.max(largest, axis=2, keepdims=True))
        ct.store(scales, (expert, top), scale.reshape((1, ROWS)))
    else:
        scale = scale_for(ct.max(largest))
        at = expert * ct.num_blocks(0) + ct.bid(0)
        scales.get_raw_memory().store_offset(at, scale)
    for step in range(down * across):
        ct.store(values, index(step), (load(step) / scale).astype(values.dtype))
