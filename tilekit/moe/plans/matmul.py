"""The routed grouped matmul and its backward pass: the checks and the launches."""

from dataclasses import dataclass
from typing import Any

from ...ops.plan import Named, Spec
from ...ops.running import Request
from ..common import checks
from ..formats import Stack
from . import gemm
from .call import TOKEN_ROWS, Call, bias_spec, out_spec, row_dtypes
from .gradients import BackwardPass
from .routed import RoutedOperation, RoutedPlan


def check(call: Call, out: Any) -> Request:
    (tokens, top_k, experts, *_), given = call.routes, call.operands
    stack, weights = call.stack("weights")
    (_, n, k), by_token = stack.shape, call.kind == TOKEN_ROWS
    reason = f"the routing's rows in mode {call.kind.upper()}, by in_features of `expert_weights`"
    due = tokens if by_token else tokens * top_k, k
    x = checks.rows("input", given.input, row_dtypes(stack), due, reason)
    bias, scales = checks.bias("bias", given.bias, stack.name, stack.shape, x.dtype), None
    if given.route_weights is not None:
        scales = checks.route_weights(given.route_weights, x.dtype, tokens, top_k)
    views = [view for view in (x, *weights, bias, scales) if view]
    result = checks.output(out, (tokens * top_k, n), views)
    operation = Matmul(
        top_k,
        experts,
        input=Spec.of(x, batched=True),
        expert_weights=stack,
        out=out_spec(result, n, x.dtype),
        by_token=by_token,
        weighted=scales is not None,
        bias=bias_spec(bias),
        route_weights_dtype=scales.dtype if scales else "float32",
    )
    return call.request(operation, views + result)


@dataclass(frozen=True)
class Matmul(RoutedOperation):
    name = "moe.matmul"
    input: Spec
    expert_weights: Stack
    out: Spec
    by_token: bool
    weighted: bool
    bias: Spec | None = None
    route_weights_dtype: str = "float32"

    @property
    def routes_per_row(self) -> int:
        return self.top_k if self.by_token else 1

    def _route_weights(self, plan: RoutedPlan, tokens: int) -> Named | None:
        if not self.weighted:
            return None
        return plan.array("route_weights", self.route_weights_dtype, tokens, self.top_k)

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        (_, n, k), routes = self.expert_weights.shape, plan.sorting.routes
        product = gemm.Product(
            x=plan.array("input", self.input, routes // self.routes_per_row, k),
            stack=self.expert_weights,
            out=plan.array("out", self.out, routes, n),
            routes_per_row=self.routes_per_row,
            bias=plan.optional("bias", self.bias),
            scales=self._route_weights(plan, tokens),
        )
        gemm.grouped(plan, product)


@dataclass(frozen=True)
class MatmulBackward(Matmul):
    """`out` describes the output's gradient, and `wanted` names the arguments that get one."""

    name = "moe.matmul_backward"
    wanted: str = ""

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        (_, n, k), routes = self.expert_weights.shape, plan.sorting.routes
        wanted = self.wanted.split()
        back = BackwardPass(plan, self.input.dtype, self.route_weights_dtype, wanted)
        height = routes // self.routes_per_row
        scales, upstream = self._route_weights(plan, tokens), None
        given = plan.array("out_gradient", self.out, routes, n)
        out_gradient = back.sorted(given, 1)
        if "input" in wanted or "route_weights" in wanted:
            upstream = back.through(self.expert_weights, out_gradient, back.upstream(k, scales))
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
            back.weight_gradient(self.expert_weights, out_gradient, weighted)
