"""Checks the arguments of each MoE call, and says which operation they ask for."""

import operator
from typing import Any, NamedTuple

from .. import arrays
from ..arrays import View
from ..errors import ArgumentError
from ..serving.operations import Spec
from . import checks
from .operations import Layer, Matmul, Route
from .plan import TABLES, MoeOperation, Sorting

MOST_EXPERTS = 1023
"""Inactive routes take the last of 1024 buckets."""


class Routes(NamedTuple):
    """What a MoeRouting holds."""

    tokens: int
    top_k: int
    experts: int
    tables: list[Any]
    home: int | None = None
    """The stream that the tables were allocated on, if they must be kept alive off it."""


class Request(NamedTuple):
    operation: MoeOperation
    tokens: int
    views: list[View]
    """The caller's arrays, named as in the plan. New arrays are of the kind of the first."""
    routes: Routes | None = None

    def placed(self) -> list[View]:
        """The arrays that must share a device."""
        return self.views + (
            [arrays.require("routing", self.routes.tables[1])] if self.routes else []
        )

    def tables(self) -> dict[str, Any]:
        return dict(zip(TABLES, self.routes.tables, strict=True)) if self.routes else {}


def route(topk_ids: Any, num_experts: Any) -> Request:
    is_integer = hasattr(num_experts, "__index__") and not isinstance(num_experts, bool)
    if not (is_integer and 1 <= num_experts <= MOST_EXPERTS):
        raise ArgumentError(
            f"Argument `num_experts` is {num_experts!r}. Pass an int from 1 to {MOST_EXPERTS}."
        )
    view = checks.array("topk_ids", topk_ids, ("int32", "uint32", "int64"), ("tokens", "top_k"))
    tokens, top_k = view.shape
    if not top_k:
        raise ArgumentError(f"Argument `topk_ids` has shape {view.shape}. top_k must be 1 or more.")
    routes, experts = tokens * top_k, operator.index(num_experts)
    checks.fits_i32("The route count (tokens * top_k) of `topk_ids`", routes)
    padded = Sorting.of(routes, experts).table_sizes[0]
    checks.fits_i32("The padded route count of `topk_ids`", padded)
    return Request(Route(top_k, experts, view.dtype), tokens, [view])


def matmul(
    input: Any,
    expert_weights: Any,
    routes: Routes,
    by_token: bool,
    route_weights: Any,
    out: Any,
    allow_large_weights: bool,
) -> Request:
    tokens, top_k, experts = routes[:3]
    weights = checks.weights("expert_weights", expert_weights, experts, allow_large_weights)
    (_, n, k), mode = weights.shape, "TOKEN_ROWS" if by_token else "ROUTED_ROWS"
    reason = f"the routing's rows in mode {mode}, by in_features of `expert_weights`"
    x = checks.rows("input", input, (tokens if by_token else tokens * top_k, k), reason)
    views, weighted = [x, weights], route_weights is not None
    if weighted:
        views.append(checks.route_weights(route_weights, tokens, top_k))
    given = checks.output(out, (tokens * top_k, n), views)
    specs = Spec.of(x, batched=True), Spec.of(weights), _result(given, n)
    return Request(
        Matmul(top_k, experts, *specs, by_token, weighted), tokens, views + given, routes
    )


def layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    routes: Routes,
    route_weights: Any,
    out: Any,
    allow_large_weights: bool,
) -> Request:
    tokens, top_k, experts = routes[:3]
    gate_up = checks.weights("gate_up_weights", gate_up_weights, experts, allow_large_weights)
    down = checks.weights("down_weights", down_weights, experts, allow_large_weights)
    (_, width, inner), hidden = down.shape, gate_up.shape[2]
    if gate_up.shape[1] != 2 * inner:
        raise ArgumentError(
            f"Argument `gate_up_weights` has shape {gate_up.shape} and `down_weights` has"
            f" {down.shape}. Pass [experts, 2 * inner, hidden] and [experts, out_features, inner]."
        )
    reason = "the routing's tokens, by in_features of `gate_up_weights`"
    x = checks.rows("input", input, (tokens, hidden), reason)
    views = [x, gate_up, down, checks.route_weights(route_weights, tokens, top_k)]
    given = checks.output(out, (tokens, width), views)
    checks.fits_i32("The element count of the routed rows", tokens * top_k * max(inner, width))
    specs = Spec.of(x, batched=True), Spec.of(gate_up), Spec.of(down), _result(given, width)
    return Request(Layer(top_k, experts, *specs), tokens, views + given, routes)


def _result(given: list[View], width: int) -> Spec:
    return Spec.of(given[0], batched=True) if given else Spec((None, width), "bfloat16")
