"""The grouped matmul of sorted rows, and its backward pass: the checks and the launches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import arrays
from ...ops.plan import Machine, Named, Spec
from ...ops.running import Request, Runner
from .. import formats
from ..common import checks
from ..common.configs import CONTIGUOUS
from ..common.sorting import BLOCK_TABLES, Sorting, count_buckets
from ..formats import Stack
from ..kernels import routing
from . import gemm
from .call import row_dtypes
from .gradients import BackwardPass, runs_table
from .routed import RoutedOperation, RoutedPlan


class Call(NamedTuple):
    rows: Any
    weights: Any
    ends: Any
    allow_large_weights: bool


def _check(name: str, rows: Any, call: Call, axis: int) -> Request:
    """`rows` have the length of that axis of the weights."""
    stack, weights = formats.checked("weights", call.weights, None, call.allow_large_weights)
    experts = checks.count("len(weights)", stack.shape[0], checks.MOST_EXPERTS)
    x = checks.array(name, rows, row_dtypes(stack), ("rows", "features"))
    reason = "the in_features of `weights`, which are [experts, out_features, in_features]"
    checks.shape(x, (count := x.shape[0], stack.shape[axis]), reason)
    checks.fits_i32("The element count of the rows or the result", count * max(stack.shape[1:]))
    checks.fits_i32("The padded row count", Sorting.of(count, experts).slots)
    ends = checks.array("ends", call.ends, ("int32", "int64"), ("experts",))
    checks.shape(ends, (experts,), "one for each expert of `weights`")
    operation = Grouped(1, experts, Spec.of(x, batched=True), stack, ends.dtype)
    return Request(operation, count, [x, *weights, ends])


def check(call: Call) -> Request:
    return _check("rows", call.rows, call, 2)


def check_backward(call: Call, out_gradient: Any, wants_rows: bool) -> Request:
    """The call has its rows only if the weights are to get a gradient."""
    request = _check("out_gradient", out_gradient, call, 1)
    rows = [] if call.rows is None else [arrays.require("rows", call.rows)]
    kept = Spec.of(rows[0], batched=True) if rows else None
    operation = GroupedBackward(**vars(request.operation), wants_rows=wants_rows, kept_rows=kept)
    return request._replace(operation=operation, views=request.views + rows)


forward, backward = Runner(check), Runner(check_backward)


@dataclass(frozen=True)
class Grouped(RoutedOperation):
    """Each row is a token with one route."""

    name = "moe.grouped"
    input: Spec
    weights: Stack
    ends_dtype: str

    def empty_plan(self, tokens: int, machine: Machine) -> RoutedPlan:
        sorting = Sorting.of(tokens, self.experts)._replace(has_queue=False)
        return RoutedPlan(machine, sorting=sorting, experts=self.experts)

    def _cut_into_blocks(self, plan: RoutedPlan, lists_runs: bool = False) -> None:
        rows, block_rows, blocks, _ = plan.sorting
        for name in BLOCK_TABLES:
            plan.workspace(name, "int32", plan.sorting.table_sizes[name])
        grid, runs = -(-blocks // routing.CUT_BLOCKS), None
        if lists_runs:
            grid, runs = max(grid, self.experts), runs_table(plan)
        plan.launch(
            routing.cut_into_blocks,
            (grid,),
            plan.array("ends", self.ends_dtype, self.experts),
            *BLOCK_TABLES,
            runs,
            rows,
            block_rows,
            count_buckets(self.experts),
        )

    def _multiply(self, plan: RoutedPlan, x: Named, stack: Stack, out: str) -> None:
        result = plan.array(out, self.input.dtype, plan.sorting.routes, stack.shape[1])
        gemm.grouped(plan, gemm.Product(x, stack, result, CONTIGUOUS))

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        self._cut_into_blocks(plan)
        rows = plan.array("rows", self.input, tokens, self.weights.shape[2])
        self._multiply(plan, rows, self.weights, "out")


@dataclass(frozen=True)
class GroupedBackward(Grouped):
    """`input` describes the output's gradient."""

    name = "moe.grouped_backward"
    wants_rows: bool = False
    kept_rows: Spec | None = None

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        self._cut_into_blocks(plan, lists_runs=bool(self.kept_rows))
        _, n, k = self.weights.shape
        gradient = plan.array("out_gradient", self.input, tokens, n)
        back = BackwardPass(plan, self.input.dtype, "float32", (), is_padded=False)
        if self.wants_rows:
            self._multiply(plan, gradient, self.weights.reversed(), "rows_gradient")
        if self.kept_rows:
            back.weight_gradient(
                self.weights, gradient, plan.array("rows", self.kept_rows, tokens, k)
            )
