"""The forward pass of a layer as a value, and the launches that it plans."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from ..core.backend import LARGEST_GRID
from ..serving.operations import Spec
from . import steps, tiles
from .activation import Activation
from .configs import SORTED, VectorConfig
from .kernels import vectors
from .plan import MoeOperation, Named, Plan
from .steps import Stack

_MOST_SCATTERED_ROWS = 64
_MOST_VECTOR_ROUTES = 32
_CACHED_WEIGHTS = 64 << 20
"""With no more to multiply, launches cost more than reading some of them twice."""
_MOST_FP8_VECTOR_WEIGHTS = 160 << 20
"""Without tensor cores, converting FP8 takes longer than reading it."""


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
    gate_up_scales: Spec | None = None
    down_scales: Spec | None = None
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None

    @property
    def activation(self) -> Activation:
        return Activation(**{field.name: getattr(self, field.name) for field in fields(Activation)})

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return (
            Stack(
                "gate_up_weights",
                self.gate_up_weights,
                self.gate_up_transposed,
                self.gate_up_scales,
            ),
            Stack("down_weights", self.down_weights, self.down_transposed, self.down_scales),
        )

    def _preactivations(self, plan: Plan) -> Named:
        """In route order, which has no padding to keep."""
        shape = plan.sorting.routes, self.gate_up_weights.shape[1]
        return plan.array("preactivations", self.input.dtype, *shape)

    def _fill(self, plan: Plan, tokens: int) -> None:
        (self._as_vectors if self._suits_vectors(tokens) else self._as_matrices)(plan, tokens)

    def _suits_vectors(self, tokens: int) -> bool:
        routes, stacks = tokens * self.top_k, self.stacks
        weights = routes * sum(math.prod(stack.spec.shape[1:]) for stack in stacks)
        # Each route reads its expert for itself, so few of them may share one.
        is_sparse = tokens == 1 or 4 * routes <= self.experts
        is_slow = any(stack.scales for stack in stacks) and weights > _MOST_FP8_VECTOR_WEIGHTS
        return (
            routes <= _MOST_VECTOR_ROUTES
            and (weights <= _CACHED_WEIGHTS or (is_sparse and not is_slow))
            and not any(stack.transposed or stack.spec.shape[2] % tiles.ALIGNED for stack in stacks)
            and not any(
                stack.scaling and stack.scaling.row_split % tiles.ALIGNED for stack in stacks
            )
            and routes * max(self.down_weights.shape[1:]) <= LARGEST_GRID
        )

    def _as_vectors(self, plan: Plan, tokens: int) -> None:
        (_, width, inner), hidden = self.down_weights.shape, self.gate_up_weights.shape[2]
        (gate_up, down), (routes, block_rows, *_) = self.stacks, plan.sorting

        def projection(stack: Stack, bias_name: str, bias: Spec | None) -> tuple[Named | None, ...]:
            own = plan.array(stack.name, stack.spec), stack.scales_in(plan)
            return *own, bias and plan.array(bias_name, bias), Named("owners"), Named("positions")

        activated = plan.workspace("activated", self.input.dtype, routes, inner)
        rows, depth = tiles.for_vectors(1 + self.gated, hidden, gate_up.scales is not None)
        plan.launch(
            vectors.project_and_activate,
            (routes * (inner // rows),),
            plan.array("input", self.input, tokens, hidden),
            *projection(gate_up, "gate_up_bias", self.gate_up_bias),
            activated,
            self._preactivations(plan) if self.keeps_preactivations else None,
            VectorConfig(
                inner, hidden, self.top_k, self.activation, gate_up.scaling, block_rows, rows, depth
            ),
        )
        rows, depth = tiles.for_vectors(self.top_k, inner, down.scales is not None)
        plan.launch(
            vectors.project_and_sum,
            (tokens * -(-width // rows),),
            activated,
            *projection(down, "down_bias", self.down_bias),
            plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k),
            plan.array("out", self.out, tokens, width),
            VectorConfig(width, inner, self.top_k, None, down.scaling, block_rows, rows, depth),
        )

    def _as_matrices(self, plan: Plan, tokens: int) -> None:
        (_, width, inner), hidden = self.down_weights.shape, self.gate_up_weights.shape[2]
        (gate_up, down), sorting = self.stacks, plan.sorting
        # Scattering small blocks saves writing their padding. Large ones store faster whole.
        stays_sorted = sorting.rows > _MOST_SCATTERED_ROWS // (2 if down.takes_fp8_rows else 1)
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
