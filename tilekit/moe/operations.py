"""The forward MoE calls as values, and the launches that each plans."""

from dataclasses import dataclass, fields
from typing import ClassVar

from ..serving.operations import Spec
from . import configs, steps
from .activation import Activation
from .configs import SORTED, GatingConfig
from .kernels import gating, routing
from .plan import TABLES, MoeOperation, Named, Plan
from .steps import Stack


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
        config = configs.for_gating(self.experts, self.top_k, self.scoring, self.renormalize)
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
        (routes, rows, _), experts = plan.sorting, self.experts
        arrays = plan.array("topk_ids", self.ids_dtype, tokens, self.top_k), *map(Named, TABLES)
        chunks = -(-routes // routing.CHUNK)
        if chunks <= 1:
            size = routing.SMALL_CHUNK if routes <= routing.SMALL_CHUNK else routing.CHUNK
            plan.launch(routing.route_one_chunk, (1,), *arrays, routes, experts, rows, size)
            return
        buckets = max(16, 1 << experts.bit_length())
        counts = plan.workspace("counts", "int32", chunks + 1, buckets)
        args = *arrays, counts, routes, experts, buckets
        plan.launch(routing.count_routes, (chunks,), *args)
        plan.launch(routing.scan_counts, (buckets // routing.SCAN_COLUMNS,), counts)
        plan.launch(routing.place_routes, (chunks,), *args, rows)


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

    @property
    def routes_per_row(self) -> int:
        return self.top_k if self.by_token else 1

    @property
    def stack(self) -> Stack:
        return Stack("expert_weights", self.expert_weights, self.transposed)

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


@dataclass(frozen=True)
class Layer(MoeOperation):
    """Its activations stay in slot order between the two GEMMs."""

    name = "moe.layer"
    keeps_preactivations: ClassVar[bool] = False
    input: Spec
    gate_up_weights: Spec
    down_weights: Spec
    out: Spec
    gate_up_transposed: bool = False
    down_transposed: bool = False
    gate_up_bias: Spec | None = None
    down_bias: Spec | None = None
    route_weights_dtype: str = "float32"
    function: str = "silu"
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0

    @property
    def activation(self) -> Activation:
        return Activation(**{field.name: getattr(self, field.name) for field in fields(Activation)})

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return (
            Stack("gate_up_weights", self.gate_up_weights, self.gate_up_transposed),
            Stack("down_weights", self.down_weights, self.down_transposed),
        )

    def _preactivations(self, plan: Plan) -> Named:
        """In route order, which has no padding to keep."""
        shape = plan.sorting.routes, self.gate_up_weights.shape[1]
        return plan.array("preactivations", self.input.dtype, *shape)

    def _fill(self, plan: Plan, tokens: int) -> None:
        (_, width, inner), hidden = self.down_weights.shape, self.gate_up_weights.shape[2]
        (gate_up, down), sorting = self.stacks, plan.sorting
        # Scattering small blocks saves writing their padding. Large ones store faster whole.
        stays_sorted = sorting.rows > configs.SMALL_ROWS
        height = sorting.slots if stays_sorted else sorting.routes
        activated = plan.workspace("activated", self.input.dtype, sorting.slots, inner)
        rows = plan.workspace("rows", self.out.dtype, height, width)
        steps.gemm(
            plan,
            x=plan.array("input", self.input, tokens, hidden),
            stack=gate_up,
            out=activated,
            routes_per_row=self.top_k,
            sorted_out=True,
            bias=self.gate_up_bias and plan.array("gate_up_bias", self.gate_up_bias),
            activation=self.activation,
            preactivations=self._preactivations(plan) if self.keeps_preactivations else None,
        )
        steps.gemm(
            plan,
            x=activated,
            stack=down,
            out=rows,
            routes_per_row=SORTED,
            sorted_out=stays_sorted,
            bias=self.down_bias and plan.array("down_bias", self.down_bias),
        )
        steps.sum_routes(
            plan,
            rows=rows,
            is_sorted=stays_sorted,
            scales=plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k),
            out=plan.array("out", self.out, tokens, width),
            routes_per_row=self.top_k,
        )


@dataclass(frozen=True)
class TrainingLayer(Layer):
    """Gives the same bits as Layer, and what the backward pass needs."""

    name = "moe.training_layer"
    keeps_preactivations = True
