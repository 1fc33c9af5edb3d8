"""Checks the arguments of each MoE call, and says which operation they ask for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import arrays
from ..arrays import ArraySpec, View
from ..core.backend import LARGEST_GRID_SIDE
from ..errors import ArgumentError
from ..serving.operations import Spec
from . import checks
from .activation import Activation, is_finite
from .backward import GatingBackward, LayerBackward, MatmulBackward
from .configs import FP8, GRANULARITIES
from .layer_operations import Layer, TrainingLayer
from .operations import Gating, Matmul, Quantize, Route
from .plan import MoeOperation
from .sorting import TABLES, Sorting

LAYER, TOKEN_ROWS, ROUTED_ROWS = "layer", "token_rows", "routed_rows"
_SCORINGS = ("softmax", "sigmoid")
_MATMUL_NAMES = (
    "input", "expert_weights", "bias", "route_weights", "", "", "expert_weights.scales", "",
)  # fmt: skip
_LAYER_NAMES = (
    "input", "gate_up_weights", "gate_up_bias", "route_weights", "down_weights", "down_bias",
    "gate_up_weights.scales", "down_weights.scales",
)  # fmt: skip


class Routes(NamedTuple):
    """What a MoeRouting holds."""

    tokens: int
    top_k: int
    experts: int
    tables: list[Any]
    """Those that a torch op made are longer than they need to be, which no kernel minds."""
    home: int | None = None
    """The stream that the tables were allocated on, if they must be kept alive off it."""


class Operands(NamedTuple):
    """The arrays of a call. A matmul has no second projection."""

    input: Any
    weights: Any
    bias: Any
    route_weights: Any
    down_weights: Any = None
    down_bias: Any = None
    scales: Any = None
    down_scales: Any = None
    """Only FP8 weights have scales."""


class Call(NamedTuple):
    """A matmul or a layer, not yet checked."""

    kind: str
    operands: Operands
    routes: Routes
    allow_large_weights: bool
    activation: Activation
    """A matmul ignores it."""

    @property
    def names(self) -> tuple[str, ...]:
        """The operands, as the caller knows them."""
        return _LAYER_NAMES if self.kind == LAYER else _MATMUL_NAMES

    @property
    def options(self) -> tuple[Any, ...]:
        return self.kind, bool(self.allow_large_weights), self.activation


class Request(NamedTuple):
    operation: MoeOperation
    tokens: int
    views: list[View]
    """The caller's arrays, named as in the plan. New arrays are of the kind of the first."""
    routes: Routes | None = None

    def placed(self) -> list[View]:
        """The arrays that must share a device."""
        if self.routes is None:
            return self.views
        return [*self.views, arrays.require("routing", self.routes.tables[1])]

    def tables(self) -> dict[str, Any]:
        if self.routes is None:
            return {}
        return dict(zip(TABLES, self.routes.tables, strict=False))


def gating(logits: Any, top_k: Any, scoring: Any, renormalize: Any) -> Request:
    view = checks.array("logits", logits, ("float32", *checks.HALF_FLOATS), ("tokens", "experts"))
    tokens, experts = view.shape
    if not 1 <= experts <= checks.MOST_EXPERTS:
        raise ArgumentError(
            f"Argument `logits` has shape {view.shape}. Pass 1 to {checks.MOST_EXPERTS} experts."
        )
    checks.fits_i32("The element count of `logits`", tokens * experts)
    top_k = checks.count("top_k", top_k, experts, ", the number of experts in `logits`")
    check_scoring(scoring, renormalize)
    return Request(Gating(top_k, experts, view.dtype, scoring, renormalize), tokens, [view])


def check_scoring(scoring: Any, renormalize: Any) -> None:
    if scoring not in _SCORINGS:
        raise ArgumentError(f"Argument `scoring` is {scoring!r}. Pass 'softmax' or 'sigmoid'.")
    if not isinstance(renormalize, bool):
        raise ArgumentError(f"Argument `renormalize` is {renormalize!r}. Pass True or False.")


def gating_backward(forward: Request, ids: Any, weights: Any, upstream: Any) -> Request:
    brought = {"topk_ids": ids, "route_weights": weights, "route_weights_gradient": upstream}
    views = [arrays.require(name, array) for name, array in brought.items()]
    return Request(GatingBackward(**vars(forward.operation)), forward.tokens, forward.views + views)


def route(topk_ids: Any, num_experts: Any) -> Request:
    experts = checks.count("num_experts", num_experts, checks.MOST_EXPERTS)
    view = checks.array("topk_ids", topk_ids, ("int32", "uint32", "int64"), ("tokens", "top_k"))
    tokens, top_k = view.shape
    if not top_k:
        raise ArgumentError(f"Argument `topk_ids` has shape {view.shape}. top_k must be 1 or more.")
    checks.fits_i32("The route count (tokens * top_k) of `topk_ids`", tokens * top_k)
    checks.fits_i32(
        "The padded route count of `topk_ids`", Sorting.of(tokens * top_k, experts).slots
    )
    return Request(Route(top_k, experts, view.dtype), tokens, [view])


def quantizing(weights: Any, per: Any) -> Request:
    if per not in GRANULARITIES:
        raise ArgumentError(f"Argument `per` is {per!r}. Pass 'block', 'channel' or 'expert'.")
    experts = checks.stack("weights", weights).shape[0]
    view = checks.weights("weights", weights, experts, allow_large=True)
    checks.count("len(weights)", experts, LARGEST_GRID_SIDE)
    return Request(Quantize(1, experts, Spec.of(view), checks.is_transposed(view), per), 1, [view])


def forward(call: Call, out: Any = None, for_training: bool = False) -> Request:
    if call.kind != LAYER:
        return _matmul(call, out)
    return _layer(call, out, TrainingLayer if for_training else Layer)


def backward(call: Call, out_gradient: Any, preactivations: Any, wanted: Sequence[bool]) -> Request:
    """`wanted` has a flag for each operand. The input is None if no wanted gradient needs it."""
    gradient, (x, weights, *_) = arrays.require("out_gradient", out_gradient), call.operands
    if x is None:
        rows = call.routes.tokens * (call.routes.top_k if call.kind == ROUTED_ROWS else 1)
        stand_in = ArraySpec((rows, weights.shape[2]), gradient.dtype)
        call = call._replace(operands=call.operands._replace(input=stand_in))
    request = forward(call)
    views = [gradient, *request.views[x is None :]]
    if call.kind == LAYER:
        views.append(arrays.require("preactivations", preactivations))
    names = " ".join(name for name, is_wanted in zip(call.names, wanted, strict=False) if is_wanted)
    fields: dict[str, Any] = {"out": Spec.of(gradient, batched=True), "wanted": names}
    operation = (LayerBackward if call.kind == LAYER else MatmulBackward)(
        **vars(request.operation) | fields
    )
    return request._replace(operation=operation, views=views)


def _matmul(call: Call, out: Any) -> Request:
    (tokens, top_k, experts, *_), given = call.routes, call.operands
    weights, weight_scales = _stack(call, "expert_weights", given.weights, given.scales)
    (_, n, k), by_token = weights.shape, call.kind == TOKEN_ROWS
    reason = f"the routing's rows in mode {call.kind.upper()}, by in_features of `expert_weights`"
    due = tokens if by_token else tokens * top_k, k
    x = checks.rows("input", given.input, _dtypes_for(weights), due, reason)
    bias, scales = checks.bias("bias", given.bias, weights, x.dtype), None
    if given.route_weights is not None:
        scales = checks.route_weights(given.route_weights, x.dtype, tokens, top_k)
    views = [view for view in (x, weights, weight_scales, bias, scales) if view]
    result = checks.output(out, (tokens * top_k, n), views)
    operation = Matmul(
        top_k,
        experts,
        input=Spec.of(x, batched=True),
        expert_weights=Spec.of(weights),
        out=_result(result, n, x.dtype),
        by_token=by_token,
        weighted=scales is not None,
        transposed=checks.is_transposed(weights),
        bias=_unaligned(bias),
        scales=_scales_spec(weight_scales, weights),
        route_weights_dtype=scales.dtype if scales else "float32",
    )
    return Request(operation, tokens, views + result, call.routes)


def _layer(call: Call, out: Any, kind: type[Layer]) -> Request:
    (tokens, top_k, experts, *_), given, activation = call.routes, call.operands, call.activation
    gate_up, gate_up_scales = _stack(call, "gate_up_weights", given.weights, given.scales)
    down, down_scales = _stack(
        call, "down_weights", given.down_weights, given.down_scales, _dtypes_for(gate_up)
    )
    (_, width, inner), (_, height, hidden) = down.shape, gate_up.shape
    if height != (2 * inner if activation.gated else inner):
        rows = "2 * inner" if activation.gated else "inner"
        raise ArgumentError(
            f"Argument `gate_up_weights` has shape {gate_up.shape} and `down_weights` has"
            f" {down.shape}. Pass [experts, {rows}, hidden] and [experts, out_features, inner]."
            " Pass weights that are stored the other way round as weights.mT."
        )
    reason = "the routing's tokens, by in_features of `gate_up_weights`"
    x = checks.rows("input", given.input, _dtypes_for(gate_up, down), (tokens, hidden), reason)
    scales = checks.route_weights(given.route_weights, x.dtype, tokens, top_k)
    gate_up_bias = checks.bias("gate_up_bias", given.bias, gate_up, x.dtype)
    down_bias = checks.bias("down_bias", given.down_bias, down, x.dtype)
    stacks = gate_up, gate_up_scales, down, down_scales
    views = [view for view in (x, *stacks, scales, gate_up_bias, down_bias) if view]
    result = checks.output(out, (tokens, width), views)
    checks.fits_i32("The element count of the routed rows", tokens * top_k * max(inner, width))
    settings: dict[str, Any] = {
        name: float(value) if is_finite(value) else value
        for name, value in vars(activation).items()
    }
    operation = kind(
        top_k,
        experts,
        input=Spec.of(x, batched=True),
        gate_up_weights=Spec.of(gate_up),
        down_weights=Spec.of(down),
        out=_result(result, width, x.dtype),
        gate_up_transposed=checks.is_transposed(gate_up),
        down_transposed=checks.is_transposed(down),
        gate_up_bias=_unaligned(gate_up_bias),
        down_bias=_unaligned(down_bias),
        route_weights_dtype=scales.dtype,
        gate_up_scales=_scales_spec(gate_up_scales, gate_up),
        down_scales=_scales_spec(down_scales, down),
        **settings,
    )
    return Request(operation, tokens, views + result, call.routes)


def _stack(
    call: Call, name: str, values: Any, scales: Any, dtypes: tuple[str, ...] = checks.HALF_FLOATS
) -> tuple[View, View | None]:
    dtypes = dtypes if scales is None else (FP8,)
    view = checks.weights(name, values, call.routes.experts, call.allow_large_weights, dtypes)
    return view, None if scales is None else checks.scales(f"{name}.scales", scales, view)


def _dtypes_for(*stacks: View) -> tuple[str, ...]:
    """Those that rows may have. FP8 weights take either."""
    return tuple(stack.dtype for stack in stacks if stack.dtype != FP8)[:1] or checks.HALF_FLOATS


def _unaligned(view: View | None) -> Spec | None:
    """No kernel depends on the alignment of a bias or of scales."""
    return None if view is None else Spec(view.shape, view.dtype)


def _scales_spec(view: View | None, weights: View) -> Spec | None:
    """Kernels see E8M0 as its bytes, since not every GPU has the type."""
    if view is None:
        return None
    shape = checks.layouts_of_scales(weights.shape)[view.shape]
    return Spec(shape, "uint8" if view.itemsize == 1 else view.dtype)


def _result(given: list[View], width: int, dtype: str) -> Spec:
    return Spec.of(given[0], batched=True) if given else Spec((None, width), dtype)
