"""A whole layer and its backward pass: the checks and the launches."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ... import symbolic
from ...core.backend import LARGEST_GRID
from ...errors import ArgumentError
from ...ops.plan import HOPPER, HOPPER_MULTIPROCESSORS, Named, Spec
from ...ops.running import Request
from ..activation import SWIGLU, Activation, is_finite
from ..common import checks, planes
from ..common.configs import ALIGNED, FULL_ROWS, SORTED, VectorConfig, count_pieces
from ..common.sorting import Sorting
from ..formats import Stack
from ..kernels import vectors
from ..tiles import vectors as vector_tiles
from . import gemm, overlap, routing
from .call import LAYER, Call, Operands, bias_spec, out_spec, row_dtypes
from .gradients import BackwardPass
from .routed import RoutedOperation, RoutedPlan

_MOST_VECTOR_ROUTES = 32
_CACHED_WEIGHTS = 64 << 20
"""With no more to multiply, launches cost more than reading some of them twice."""
_MOST_NARROW_WEIGHTS = 512 << 20, 96 << 20
"""For one or two tokens, and for more. Without tensor cores, these are bound by instructions."""
_LEAST_ROUNDING_COLUMNS, _MOST_HIDDEN_PER_INNER = 2048 * HOPPER_MULTIPROCESSORS, 8
"""A GEMM that rounds takes two tiles in turn. So its last wave is longer, and it reads its rows
twice, which must stay in L2 meanwhile."""


def check(call: Call, out: Any, for_training: bool) -> Request:
    (tokens, top_k, experts, *_), given = call.routes, call.operands
    activation = symbolic.concrete(call.activation)
    gate_up, gate_up_views = call.stack("weights")
    down, down_views = call.stack("down_weights", row_dtypes(gate_up))
    (_, width, inner), (_, height, hidden) = down.shape, gate_up.shape
    if height != (2 * inner if activation.gated else inner):
        rows = "2 * inner" if activation.gated else "inner"
        raise ArgumentError(
            f"Argument `gate_up_weights` has shape {gate_up.shape} and `down_weights` has"
            f" {down.shape}. Pass [experts, {rows}, hidden] and [experts, out_features, inner]."
            " Pass weights that are stored the other way round as weights.mT."
        )
    symbolic.concrete(gate_up).format.check_activation(gate_up.name, activation)
    reason = "the routing's tokens, by in_features of `gate_up_weights`"
    x = checks.rows("input", given.input, row_dtypes(gate_up, down), (tokens, hidden), reason)
    scales = checks.route_weights(given.route_weights, x.dtype, tokens, top_k)
    bias = checks.bias("gate_up_bias", given.bias, gate_up.name, gate_up.shape, x.dtype)
    down_bias = checks.bias("down_bias", given.down_bias, down.name, down.shape, x.dtype)
    views = [view for view in (x, *gate_up_views, *down_views, scales, bias, down_bias) if view]
    result = checks.output(out, (tokens, width), views)
    checks.fits_i32("The element count of the routed rows", tokens * top_k * max(inner, width))
    # A limit of 7 and one of 7.0 must give the same kernels.
    floats: Any = {name: float(n) for name, n in vars(activation).items() if is_finite(n)}
    operation = (TrainingLayer if for_training else Layer)(
        top_k,
        experts,
        input=Spec.of(x, batched=True),
        gate_up_weights=gate_up,
        down_weights=down,
        out=out_spec(result, width, x.dtype),
        gate_up_bias=bias_spec(bias),
        down_bias=bias_spec(down_bias),
        route_weights_dtype=scales.dtype,
        activation=replace(activation, **floats),
    )
    return call.request(operation, views + result)


def check_with_routing(
    ids: Any, experts: int, operands: Operands, activation: Activation
) -> Request:
    route: Any = routing.check(ids, experts)
    routes = routing.Routes(route.tokens, route.operation.top_k, route.operation.experts, [])
    request = check(Call(LAYER, operands, routes, True, activation), None, False)
    operation = RoutingLayer(**vars(request.operation), ids_dtype=route.operation.ids_dtype)
    return request._replace(operation=operation, views=request.views + route.views)


@dataclass(frozen=True)
class Layer(RoutedOperation):
    """Its activations stay in slot order between the two GEMMs."""

    name = "moe.layer"
    keeps_preactivations: ClassVar[bool] = False
    input: Spec
    gate_up_weights: Stack
    down_weights: Stack
    out: Spec
    gate_up_bias: Spec | None = None
    down_bias: Spec | None = None
    route_weights_dtype: str = "float32"
    activation: Activation = SWIGLU

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self.gate_up_weights, self.down_weights

    def tier(self, tokens: int) -> tuple[int, ...]:
        sorting = Sorting.of(tokens * self.top_k, self.experts)
        return (
            *super().tier(tokens),
            *overlap.Tier.of(sorting, *self.stacks),
            self._suits_rounding_in_gemm(sorting),
        )

    def _preactivations(self, plan: RoutedPlan) -> Named:
        """In route order, which has no padding to keep."""
        shape = plan.sorting.routes, self.gate_up_weights.shape[1]
        return plan.array("preactivations", self.input.dtype, *shape)

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        (self._as_vectors if self._suits_vectors(tokens) else self._as_matrices)(plan, tokens)

    def _suits_vectors(self, tokens: int) -> bool:
        if (routes := tokens * self.top_k) > _MOST_VECTOR_ROUTES:
            return False
        stacks = self.stacks
        weights = routes * sum(math.prod(stack.shape[1:]) for stack in stacks)
        # Each route reads its expert for itself, so few of them may share one.
        is_sparse = tokens == 1 or 4 * routes <= self.experts
        most = _MOST_NARROW_WEIGHTS[tokens > 2]
        is_slow = weights > most and any(stack.format.bits < 16 for stack in stacks)
        return (
            (weights <= _CACHED_WEIGHTS or (is_sparse and not is_slow))
            and not any(stack.transposed or stack.shape[2] % ALIGNED for stack in stacks)
            and routes * max(self.down_weights.shape[1:]) <= LARGEST_GRID
        )

    def _as_vectors(self, plan: RoutedPlan, tokens: int) -> None:
        (gate_up, down), (routes, block_rows, *_) = self.stacks, plan.sorting
        (_, width, inner), hidden = down.shape, gate_up.shape[2]
        architecture = plan.machine.architecture

        def projection(stack: Stack, bias_name: str, bias: Spec | None) -> tuple[Any, ...]:
            own = stack.format.arrays(plan, stack)
            return *own, plan.optional(bias_name, bias), Named("owners"), Named("positions")

        activated = plan.workspace("activated", self.input.dtype, routes, inner)
        tiles = vector_tiles.for_first(architecture, gate_up, self.activation.gated)
        config = VectorConfig(inner, hidden, self.top_k, self.activation, block_rows, *tiles[:3])
        plan.launch(
            vectors.project_and_activate.replace_hints(**tiles.hints),
            (routes * (inner // config.rows),),
            plan.array("input", self.input, tokens, hidden),
            *projection(gate_up, "gate_up_bias", self.gate_up_bias),
            activated,
            self._preactivations(plan) if self.keeps_preactivations else None,
            gate_up.format,
            config,
        )
        tiles = vector_tiles.for_second(architecture, down, self.top_k, tokens)
        config = VectorConfig(width, inner, self.top_k, None, block_rows, *tiles[:3])
        plan.launch(
            vectors.project_and_sum.replace_hints(**tiles.hints),
            (tokens * -(-width // config.rows),),
            activated,
            *projection(down, "down_bias", self.down_bias),
            *self._results(plan, tokens),
            down.format,
            config,
        )

    def _results(self, plan: RoutedPlan, tokens: int) -> tuple[Named, Named]:
        """The route weights, and the output that they make."""
        scales = plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k)
        return scales, plan.array("out", self.out, tokens, self.down_weights.shape[1])

    def _suits_rounding_in_gemm(self, sorting: Sorting) -> bool:
        """Whether the first GEMM should round its results for the second, which saves a pass."""
        (_, height, hidden), inner = self.gate_up_weights.shape, self.down_weights.shape[2]
        first, second = (stack.format.rounded_columns for stack in self.stacks)
        return (
            0 < first == second
            and not inner % second
            and sorting.rows == FULL_ROWS
            and sorting.blocks * height > _LEAST_ROUNDING_COLUMNS
            and hidden <= _MOST_HIDDEN_PER_INNER * inner
        )

    def _as_matrices(self, plan: RoutedPlan, tokens: int) -> None:
        (_, width, inner), hidden = self.down_weights.shape, self.gate_up_weights.shape[2]
        (gate_up, down), sorting = self.stacks, plan.sorting
        piece = overlap.piece_of_k(plan, gate_up, down)
        # Scattering small blocks saves writing their padding. Large ones store faster whole.
        stays_sorted = sorting.rows > down.format.most_scattered_rows and not piece
        in_planes = gemm.takes_planes(plan, down)
        columns = planes.padded(inner) if in_planes else inner
        pieces = count_pieces(columns, piece)
        height = sorting.slots if stays_sorted else sorting.routes * pieces
        activated_scales = None
        if plan.machine.architecture == HOPPER and self._suits_rounding_in_gemm(sorting):
            activated, activated_scales = down.format.rounded_rows(
                plan, "activated", sorting.slots, inner
            )
        else:
            activated = plan.workspace("activated", self.input.dtype, sorting.slots, columns)
        rows = plan.workspace("rows", "float32" if piece else self.out.dtype, height, width)
        first = gemm.Product(
            x=plan.array("input", self.input, tokens, hidden),
            stack=gate_up,
            out=activated,
            routes_per_row=self.top_k,
            sorted_out=True,
            bias=plan.optional("gate_up_bias", self.gate_up_bias),
            activation=self.activation,
            preactivations=self._preactivations(plan) if self.keeps_preactivations else None,
            out_in_planes=in_planes,
            out_scales=activated_scales,
        )
        bias = plan.optional("down_bias", self.down_bias)
        second = gemm.Product(
            activated,
            down,
            rows,
            SORTED,
            stays_sorted,
            bias,
            piece=piece,
            x_scales=activated_scales,
        )
        if overlap.pays(plan, gate_up, down):
            overlap.launch(plan, first, second)
        else:
            gemm.grouped(plan, first)
            gemm.grouped(plan, second)
        scales, out = self._results(plan, tokens)
        gemm.sum_routes(
            plan,
            rows=rows,
            is_sorted=stays_sorted,
            scales=scales,
            out=out,
            routes_per_row=self.top_k,
            pieces=pieces,
        )


@dataclass(frozen=True)
class TrainingLayer(Layer):
    """Gives the same bits as Layer, and what the backward pass needs."""

    name = "moe.training_layer"
    keeps_preactivations = True


@dataclass(frozen=True)
class RoutingLayer(Layer):
    """Sorts the routes first, into workspaces. One call costs the host less than two."""

    name = "moe.routing_layer"
    ids_dtype: str = "int64"

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        plan.workspaces += plan.sorting.table_sizes
        routing.Route(self.top_k, self.experts, self.ids_dtype).fill(plan, tokens)
        super().fill(plan, tokens)


@dataclass(frozen=True)
class LayerBackward(Layer):
    """`out` describes the output's gradient, and `wanted` names the arguments that get one."""

    name = "moe.layer_backward"
    wanted: str = ""

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        (_, width, inner), (_, height, hidden) = self.down_weights.shape, self.gate_up_weights.shape
        wanted = set(self.wanted.split())
        back = BackwardPass(plan, self.input.dtype, self.route_weights_dtype, wanted)
        (gate_up, down), upstream, weighted, of_preactivations = self.stacks, None, None, None
        scales = plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k)
        given = plan.array("out_gradient", self.out, tokens, width)
        out_gradient = back.sorted(given, self.top_k)
        if wanted & {"input", "gate_up_weights", "gate_up_bias"}:
            of_preactivations = back.workspace("preactivations_gradient", height)
        if of_preactivations or "route_weights" in wanted:
            upstream = back.through(down, out_gradient, back.upstream(inner, scales))
        if "down_weights" in wanted:
            weighted = back.workspace("weighted", inner)
        if upstream or weighted:
            back.route_gradients(
                source=self._preactivations(plan),
                activation=self.activation,
                upstream=upstream,
                scales=scales,
                bias=("down_bias", self.down_bias),
                out_gradient=out_gradient,
                weighted=weighted,
                source_gradient=of_preactivations,
            )
        if self.down_bias and "down_bias" in wanted:
            back.bias_gradient("down_bias", self.down_bias, out_gradient, scales)
        if weighted:
            if back.has_narrow_range:
                out_gradient = back.sorted(given, self.top_k, scales)
            back.weight_gradient(down, out_gradient, weighted)
        if of_preactivations is None:
            return
        if "gate_up_weights" in wanted:
            x = plan.array("input", self.input, tokens, hidden)
            back.weight_gradient(gate_up, of_preactivations, back.sorted(x, self.top_k))
        if self.gate_up_bias and "gate_up_bias" in wanted:
            back.bias_gradient("gate_up_bias", self.gate_up_bias, of_preactivations, None)
        if "input" in wanted:
            of_rows = back.through(gate_up, of_preactivations, back.scratch(hidden))
            back.input_gradient(of_rows, None, tokens, self.top_k)
