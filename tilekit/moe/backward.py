"""The backward passes as values, and the launches that each plans.

Each has the fields of its forward operation, where `out` now describes the output's gradient.
`wanted` names the arguments whose gradients are computed, and `x_gradient` receives that of `x`.
"""

from dataclasses import dataclass

from ..core.backend import LARGEST_GRID, LARGEST_GRID_SIDE
from ..serving.operations import Spec
from . import steps
from . import tiles as shapes
from .activation import Activation
from .configs import SORTED, RouteGradientConfig, WeightGradientConfig
from .kernels import gating, parameter_gradients, rows
from .layer_operations import Layer
from .operations import Gating, Matmul
from .plan import Named, Plan, tall_grid
from .steps import BLOCK_TABLES, Stack

_ROW_SLOTS, _ROW_WIDTH = 4, 256
_SORT_SLOTS, _SORT_WIDTH = 16, 256
_BIAS_SLOTS, _BIAS_WIDTH = 64, 64


@dataclass(frozen=True)
class GatingBackward(Gating):
    name = "moe.gating_backward"

    def _fill(self, plan: Plan, tokens: int) -> None:
        grid, arrays, config = self._launch(plan, tokens)
        upstream = plan.array("route_weights_gradient", "float32", tokens, self.top_k)
        out = plan.array("logits_gradient", self.logits_dtype, tokens, self.experts)
        plan.launch(gating.logits_gradient, grid, *arrays, upstream, out, config, early=False)


@dataclass(frozen=True)
class MatmulBackward(Matmul):
    name = "moe.matmul_backward"
    wanted: str = ""

    def _fill(self, plan: Plan, tokens: int) -> None:
        (_, n, k), routes = self.expert_weights.shape, plan.sorting.routes
        wanted = self.wanted.split()
        back, height = _Pass(plan, self, self.input.dtype), routes // self.routes_per_row
        scales, upstream = self._route_weights(plan, tokens), None
        given = plan.array("out_gradient", self.out, routes, n)
        out_gradient = back.sorted(given, 1)
        if "input" in wanted or "route_weights" in wanted:
            upstream = back.through(self.stack, out_gradient, back.upstream(k, scales))
        if upstream and "input" in wanted:
            back.input_gradient(upstream, scales, height, self.routes_per_row)
        weighted = back.workspace("weighted", k) if "expert_weights" in wanted else None
        if weighted or "route_weights" in wanted:
            back.route_gradients(
                source=plan.array("input", self.input, height, k),
                routes_per_row=self.routes_per_row,
                upstream=upstream if "route_weights" in wanted else None,
                scales=scales,
                bias=("bias", self.bias),
                out_gradient=out_gradient,
                weighted=weighted,
            )
        if self.bias and "bias" in wanted:
            back.bias_gradient("bias", self.bias, out_gradient, scales)
        if weighted:
            if scales and back.has_narrow_range:
                out_gradient = back.sorted(given, 1, scales)
            back.weight_gradient(self.stack, out_gradient, weighted)


@dataclass(frozen=True)
class LayerBackward(Layer):
    name = "moe.layer_backward"
    wanted: str = ""

    def _fill(self, plan: Plan, tokens: int) -> None:
        (_, width, inner), (_, height, hidden) = self.down_weights.shape, self.gate_up_weights.shape
        back, wanted = _Pass(plan, self, self.input.dtype), set(self.wanted.split())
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


@dataclass
class _Pass:
    """Adds the steps of one backward pass to a plan. All its workspaces are in slot order."""

    plan: Plan
    operation: MatmulBackward | LayerBackward
    dtype: str

    @property
    def has_narrow_range(self) -> bool:
        """float16 overflows and underflows, so it may hold only values that torch's own backward
        pass holds. There a route's weight multiplies the output's gradient first."""
        return self.dtype == "float16"

    def upstream(self, width: int, scales: Named | None) -> Named:
        """For the gradient that comes back through the weights, before the route's weight."""
        dtype = "float32" if scales and self.has_narrow_range else self.dtype
        return self.plan.workspace("upstream", dtype, self.plan.sorting.slots, width)

    def workspace(self, name: str, width: int) -> Named:
        return self.plan.workspace(name, self.dtype, self.plan.sorting.slots, width)

    def scratch(self, width: int) -> Named:
        """One array for all rows of this width, so each use ends the one before."""
        return self.workspace(f"rows_of_{width}", width)

    def sorted(self, x: Named, routes_per_row: int, scales: Named | None = None) -> Named:
        """A copy in scratch. Gathering along the summed axis makes a GEMM three times slower."""
        n, sorting = self.plan.arrays[x].shape[1], self.plan.sorting
        sides = -(-n // _SORT_WIDTH), sorting.slots // _SORT_SLOTS
        grid = min(sides[1], LARGEST_GRID), min(sides[0], LARGEST_GRID_SIDE)
        out = self.scratch(n)
        args = x, scales, out, *BLOCK_TABLES, self.operation.experts, sorting.rows
        constants = n, routes_per_row, _SORT_SLOTS, _SORT_WIDTH
        self.plan.launch(rows.sort_rows, grid, *args, *constants, early=False)
        return out

    def through(self, stack: Stack, gradient: Named, out: Named) -> Named:
        weights = stack.reversed()
        steps.gemm(
            self.plan, x=gradient, stack=weights, out=out, routes_per_row=SORTED, sorted_out=True
        )
        return out

    def input_gradient(
        self, of_rows: Named, scales: Named | None, height: int, routes_per_row: int
    ) -> None:
        width = self.plan.arrays[of_rows].shape[1]
        out = self.plan.array("input_gradient", self.dtype, height, width)
        steps.sum_routes(
            self.plan,
            rows=of_rows,
            is_sorted=True,
            scales=scales,
            out=out,
            routes_per_row=routes_per_row,
        )

    def route_gradients(
        self,
        *,
        source: Named,
        upstream: Named | None,
        scales: Named | None,
        bias: tuple[str, Spec | None],
        out_gradient: Named,
        weighted: Named | None,
        routes_per_row: int = 1,
        activation: Activation | None = None,
        source_gradient: Named | None = None,
    ) -> None:
        plan, (bias_name, bias_spec) = self.plan, bias
        of_scales = terms = None
        if scales and "route_weights" in self.operation.wanted.split():
            dtype, shape = self.operation.route_weights_dtype, plan.arrays[scales].shape
            of_scales = plan.array("route_weights_gradient", dtype, *shape)
            terms = bias_spec and plan.array(bias_name, bias_spec)
        n = plan.arrays[source].shape[1] // (2 if activation and activation.gated else 1)
        out_features = plan.arrays[out_gradient].shape[1]
        config = RouteGradientConfig(
            n,
            out_features,
            routes_per_row,
            activation,
            _ROW_SLOTS,
            _ROW_WIDTH,
            not self.has_narrow_range,
        )
        inputs = source, upstream, scales, terms, terms and out_gradient
        outputs = weighted, source_gradient, of_scales
        tables = *BLOCK_TABLES, self.operation.experts, plan.sorting.rows
        grid = tall_grid(1, plan.sorting.slots, _ROW_SLOTS)
        plan.launch(rows.route_gradients, grid, *inputs, *outputs, *tables, config, early=False)

    def weight_gradient(self, stack: Stack, gradient: Named, x: Named) -> None:
        """It is stored the way that the weights are."""
        plan, experts = self.plan, self.operation.experts
        operands = (x, gradient) if stack.transposed else (gradient, x)
        m, n = (plan.arrays[operand].shape[1] for operand in operands)
        height, tiles = shapes.for_weight_gradient(
            plan.machine.architecture, plan.sorting.rows, m, n
        )
        count = experts * -(-m // height) * -(-n // tiles.columns)
        kernel, tiles, grid = steps.spread(plan, parameter_gradients.weight_gradient, tiles, count)
        out = plan.array(f"{stack.name}_gradient", self.dtype, experts, m, n)
        config = WeightGradientConfig(m, n, height, tiles)
        plan.launch(kernel, (grid,), *operands, out, self._runs(), config, early=False)

    def bias_gradient(self, name: str, bias: Spec, gradient: Named, scales: Named | None) -> None:
        experts, n = bias.shape
        out = self.plan.array(f"{name}_gradient", bias.dtype, experts, n)
        args = gradient, scales, out, self._runs(), Named("slots"), n, _BIAS_SLOTS, _BIAS_WIDTH
        grid = -(-n // _BIAS_WIDTH), experts
        self.plan.launch(parameter_gradients.bias_gradient, grid, *args, early=False)

    def _runs(self) -> Named:
        plan, experts = self.plan, self.operation.experts
        if "runs" not in plan.arrays:
            grid, sorting = (-(-experts // parameter_gradients.RUNS_PER_BLOCK),), plan.sorting
            edges = plan.workspace("edges", "int32", 2 * experts)
            args = *BLOCK_TABLES, edges, sorting.rows, sorting.slots.bit_length()
            plan.launch(parameter_gradients.find_runs, grid, *args, early=False)
            runs = plan.workspace("runs", "int32", experts, 3)
            plan.launch(parameter_gradients.order_runs, grid, edges, runs, early=False)
        return Named("runs")
