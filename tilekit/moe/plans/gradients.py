"""The launches that the backward passes of the matmul and of the layer share."""

from collections.abc import Collection
from dataclasses import dataclass

from ...core.backend import LARGEST_GRID, LARGEST_GRID_SIDE
from ...ops.plan import HOPPER_MULTIPROCESSORS, Named, Spec, tall_grid
from ..activation import Activation
from ..common.configs import FULL_ROWS, SORTED, RouteGradientConfig, WeightGradientConfig
from ..common.sorting import BLOCK_TABLES, count_buckets
from ..formats import Stack
from ..kernels import parameter_gradients, rows
from ..tiles import shipped
from . import gemm
from .routed import RoutedPlan

_ROW_SLOTS, _ROW_WIDTH = 4, 256
_SORT_SLOTS, _SORT_WIDTH = 16, 256
_BIAS_SLOTS, _BIAS_WIDTH = 64, 64
_FEW_WEIGHTS, _LONG_SUM = 8 * HOPPER_MULTIPROCESSORS * 128 * 256, 3072
"""In a few waves of long tiles, the busiest expert's would end long after the others."""


def runs_table(plan: RoutedPlan) -> Named:
    """The workspace that `list_run` fills."""
    return plan.workspace("runs", "int32", plan.experts, 3)


@dataclass
class BackwardPass:
    """Adds the steps of one backward pass to a plan. All its workspaces are in slot order."""

    plan: RoutedPlan
    dtype: str
    route_weights_dtype: str
    wanted: Collection[str]
    """The arguments whose gradients are computed. `x_gradient` receives that of `x`."""
    is_padded: bool = True
    """Otherwise the rows are not in slots: the experts' follow on, and the plan has its `runs`."""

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
        args = x, scales, out, *BLOCK_TABLES, self.plan.experts, sorting.rows
        constants = n, routes_per_row, _SORT_SLOTS, _SORT_WIDTH
        self.plan.launch(rows.sort_rows, grid, *args, *constants, early=False)
        return out

    def through(self, stack: Stack, gradient: Named, out: Named) -> Named:
        product = gemm.Product(gradient, stack.reversed(), out, SORTED, sorted_out=True)
        gemm.grouped(self.plan, product)
        return out

    def input_gradient(
        self, of_rows: Named, scales: Named | None, height: int, routes_per_row: int
    ) -> None:
        width = self.plan.arrays[of_rows].shape[1]
        out = self.plan.array("input_gradient", self.dtype, height, width)
        gemm.sum_routes(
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
        if scales and "route_weights" in self.wanted:
            dtype, shape = self.route_weights_dtype, plan.arrays[scales].shape
            of_scales = plan.array("route_weights_gradient", dtype, *shape)
            terms = plan.optional(bias_name, bias_spec)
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
        tables = *BLOCK_TABLES, self.plan.experts, plan.sorting.rows
        grid = tall_grid(1, plan.sorting.slots, _ROW_SLOTS)
        plan.launch(rows.route_gradients, grid, *inputs, *outputs, *tables, config, early=False)

    def weight_gradient(self, stack: Stack, gradient: Named, x: Named) -> None:
        """It is stored the way that the weights are."""
        plan, experts = self.plan, self.plan.experts
        operands = (x, gradient) if stack.transposed else (gradient, x)
        m, n = (plan.arrays[operand].shape[1] for operand in operands)
        is_small = experts * m * n <= _FEW_WEIGHTS
        height, tiles = shipped.for_weight_gradient(
            plan.machine.architecture,
            plan.sorting.rows if self.is_padded else FULL_ROWS,
            m,
            n,
            few_and_long=is_small and plan.sorting.routes > _LONG_SUM * experts,
        )
        count = experts * -(-m // height) * -(-n // tiles.columns)
        kernel, tiles, grid = gemm.spread(plan, parameter_gradients.weight_gradient, tiles, count)
        out = plan.array(f"{stack.name}_gradient", self.dtype, experts, m, n)
        config = WeightGradientConfig(m, n, height, tiles, self.is_padded)
        plan.launch(kernel, (grid,), *operands, out, self.runs(), config, early=False)

    def bias_gradient(self, name: str, bias: Spec, gradient: Named, scales: Named | None) -> None:
        experts, n = bias.shape
        out = self.plan.array(f"{name}_gradient", bias.dtype, experts, n)
        args = gradient, scales, out, self.runs(), Named("slots"), n, _BIAS_SLOTS, _BIAS_WIDTH
        grid = -(-n // _BIAS_WIDTH), experts
        self.plan.launch(parameter_gradients.bias_gradient, grid, *args, early=False)

    def runs(self) -> Named:
        plan, experts = self.plan, self.plan.experts
        if "runs" not in plan.arrays:
            grid, sorting = (-(-experts // parameter_gradients.RUNS_PER_BLOCK),), plan.sorting
            edges = plan.workspace("edges", "int32", 2 * experts)
            args = *BLOCK_TABLES, edges, sorting.rows, sorting.slots.bit_length()
            plan.launch(parameter_gradients.find_runs, grid, *args, early=False)
            runs, buckets = runs_table(plan), count_buckets(experts)
            plan.launch(parameter_gradients.order_runs, (experts,), edges, runs, buckets)
        return Named("runs")
