"""Gating, routing, quantising and the matmul as values, and the launches that each plans."""

import math
from dataclasses import dataclass

from ..serving.operations import Spec
from . import steps, tiles
from .configs import FP8, GatingConfig, power_of_two, scales_shape
from .kernels import gating, quantizing, routing
from .plan import MoeOperation, Named, Plan
from .steps import Stack

_SMALLEST_CHUNK = 8
_MOST_UNSCANNED_COUNTS, _MOST_UNSCANNED_CHUNKS = 8192, 64
_QUANTIZED_ROWS = 32


@dataclass(frozen=True)
class Gating(MoeOperation):
    name = "moe.gating"
    has_routing = False
    logits_dtype: str
    scoring: str
    renormalize: bool

    def _fill(self, plan: Plan, tokens: int) -> None:
        grid, arrays, config = self._launch(plan, tokens)
        plan.launch(gating.choose_experts, grid, *arrays, config)

    def _launch(self, plan: Plan, tokens: int) -> tuple[tuple[int], list[Named], GatingConfig]:
        config = tiles.for_gating(self.experts, self.top_k, self.scoring, self.renormalize)
        arrays = [
            plan.array("logits", self.logits_dtype, tokens, self.experts),
            plan.array("topk_ids", "int32", tokens, self.top_k),
            plan.array("route_weights", "float32", tokens, self.top_k),
        ]
        return (-(-tokens // config.tokens),), arrays, config


@dataclass(frozen=True)
class Route(MoeOperation):
    name = "moe.route"
    ids_dtype: str

    def _fill(self, plan: Plan, tokens: int) -> None:
        (routes, rows, _, has_queue), experts = plan.sorting, self.experts
        ids = plan.array("topk_ids", self.ids_dtype, tokens, self.top_k)
        arrays, chunks = (ids, *steps.BLOCK_TABLES, Named("positions")), -(-routes // routing.CHUNK)
        # A torch op always has a queue, and must fill it. Other calls then bring an empty one.
        queue = Named("queue") if has_queue else plan.workspace("queue", "int32", 0)
        if chunks <= 1:
            size = max(_SMALLEST_CHUNK, power_of_two(routes))
            plan.launch(routing.route_one_chunk, (1,), *arrays, queue, routes, experts, rows, size)
            return
        buckets = max(16, 1 << experts.bit_length())
        unscanned = min(_MOST_UNSCANNED_CHUNKS, _MOST_UNSCANNED_COUNTS // buckets)
        is_scanned = chunks > unscanned
        counts = plan.workspace("counts", "int32", chunks + is_scanned, buckets)
        args = *arrays, counts, routes, experts, buckets
        plan.launch(routing.count_routes, (chunks,), *args, queue)
        if is_scanned:
            plan.launch(routing.scan_counts, (buckets // routing.SCAN_COLUMNS,), counts)
        first_slots = plan.workspace("first_slots", "int32", chunks, buckets)
        more = first_slots, queue if has_queue else None, rows
        plan.launch(routing.place_routes, (chunks,), *args, *more, 0 if is_scanned else unscanned)


@dataclass(frozen=True)
class Quantize(MoeOperation):
    name = "moe.quantize"
    has_routing = False
    weights: Spec
    transposed: bool
    per: str

    def _fill(self, plan: Plan, tokens: int) -> None:
        steps.require_fp8(plan, "weights")
        experts, n, k = self.weights.shape
        shape = scales_shape(self.weights.shape, self.per)[1:]
        stored = (experts, k, n) if self.transposed else (experts, n, k)
        plan.launch(
            quantizing.quantize_weights,
            (-(-n // _QUANTIZED_ROWS) if self.per == "channel" else math.prod(shape), experts),
            plan.array("weights", self.weights, *stored),
            plan.array("values", FP8, experts, n, k),
            plan.array("scales", "float32", experts, *shape),
            self.transposed,
            _QUANTIZED_ROWS,
            1 + len(shape),
            early=False,
        )


@dataclass(frozen=True)
class Matmul(MoeOperation):
    name = "moe.matmul"
    input: Spec
    expert_weights: Spec
    out: Spec
    by_token: bool
    weighted: bool
    transposed: bool = False
    bias: Spec | None = None
    route_weights_dtype: str = "float32"
    scales: Spec | None = None

    @property
    def routes_per_row(self) -> int:
        return self.top_k if self.by_token else 1

    @property
    def stack(self) -> Stack:
        return Stack("expert_weights", self.expert_weights, self.transposed, self.scales)

    def _route_weights(self, plan: Plan, tokens: int) -> Named | None:
        if not self.weighted:
            return None
        return plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k)

    def _fill(self, plan: Plan, tokens: int) -> None:
        (_, n, k), routes = self.expert_weights.shape, plan.sorting.routes
        steps.gemm(
            plan,
            x=plan.array("input", self.input, routes // self.routes_per_row, k),
            stack=self.stack,
            out=plan.array("out", self.out, routes, n),
            routes_per_row=self.routes_per_row,
            bias=self.bias and plan.array("bias", self.bias),
            scales=self._route_weights(plan, tokens),
        )
