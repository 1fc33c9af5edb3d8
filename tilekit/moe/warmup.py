"""Warms the MoE calls, for one token count or for all up to a maximum."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from .. import arrays, backends
from ..arrays import ArraySpec, Stream, parse_stream
from ..arrays.torch_state import is_recorded
from ..core.arguments import common_device
from ..core.keys import CacheKey
from ..errors import ArgumentError
from ..ops.running import Request
from ..warmup import report
from ..warmup.demand import Demand
from . import formats
from .activation import SWIGLU, Activation, checked
from .common import checks
from .matmul import MoeInputMode, kind_of
from .plans import gating, grouped, passes
from .plans.call import LAYER, ROUTED_ROWS, Call, Operands, row_dtypes
from .plans.routing import check as check_routing
from .routing import MoeRouting, routes_of


def warmup_routed_grouped_matmul(
    input: Any,
    expert_weights: Any,
    routing: MoeRouting,
    input_mode: MoeInputMode,
    route_weights: Any = None,
    *,
    bias: Any = None,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
    backward: bool = False,
) -> list[CacheKey]:
    """Compiles what the same call to `routed_grouped_matmul` needs. Any array may be a spec."""
    operands = Operands(input, expert_weights, bias, route_weights)
    call = Call(kind_of(input_mode), operands, routes_of(routing), allow_large_weights, SWIGLU)
    wanted = [passes.check_forward(call, out)]
    if out is not None and is_recorded(call.operands.arrays()):
        wanted.append(passes.check_forward(call))  # the result is then copied to `out`
    if backward:
        wanted += _backward_passes(call)
    tokens = range(call.routes.tokens, call.routes.tokens + 1)
    return [job() for _, job in _jobs(wanted, tokens, parse_stream(stream))]


def warmup_token_counts(
    max_tokens: int,
    top_k: int,
    expert_weights: Any,
    input_mode: MoeInputMode | None = None,
    *,
    weighted: bool | None = None,
    down_weights: Any = None,
    activation: Activation = SWIGLU,
    bias: Any = None,
    down_bias: Any = None,
    input_dtype: Any = None,
    ids_dtype: Any = "int32",
    route_weights_dtype: Any = "float32",
    allow_large_weights: bool = False,
    backward: bool = False,
) -> report.WarmupReport:
    """Warms the routing and the matmul, in parallel, and raises if anything fails.

    `input_mode` and `weighted` (whether there are route weights) default to both. With
    `down_weights`, it warms `expert_layer` in place of the matmul, and `bias` is its
    `gate_up_bias`. `backward` adds every gradient. Weights and biases may be ArraySpecs.
    `input_dtype` is the weights' unless given, and bfloat16 for quantised weights.
    """
    tokens = checks.count("max_tokens", max_tokens, checks.I32_MAX)
    top_k = checks.count("top_k", top_k, checks.I32_MAX)
    stacks = [formats.checked("expert_weights", expert_weights)[0]]
    if down_weights is not None:
        stacks.append(formats.checked("down_weights", down_weights)[0])
    input_dtype = row_dtypes(*stacks)[0] if input_dtype is None else input_dtype
    experts, _, k = stacks[0].shape
    ids, scales = (ArraySpec((tokens, top_k), dtype) for dtype in (ids_dtype, route_weights_dtype))
    wanted, routes = [check_routing(ids, experts)], routes_of(MoeRouting(ids, experts))
    if down_weights is not None:
        variants = [(LAYER, True)]
    elif down_bias is not None or checked(activation) != SWIGLU:
        name = "activation" if down_bias is None else "down_bias"
        raise ArgumentError(f"Argument `{name}` belongs to a layer. Pass `down_weights` too.")
    else:
        kinds = map(kind_of, MoeInputMode if input_mode is None else [input_mode])
        variants = list(product(kinds, (False, True) if weighted is None else (weighted,)))
    for kind, scaled in variants:
        x = ArraySpec((tokens * top_k if kind == ROUTED_ROWS else tokens, k), input_dtype)
        operands = Operands(
            x, expert_weights, bias, scales if scaled else None, down_weights, down_bias
        )
        call = Call(kind, operands, routes, allow_large_weights, checked(activation))
        wanted.append(passes.check_forward(call))
        if backward or is_recorded(call.operands.arrays()):
            wanted.append(passes.check_forward(call, for_training=True))
        if backward:
            wanted += _backward_passes(call)
    return report.run(_jobs(wanted, range(1, tokens + 1), None)).check()


def warmup_topk_gating(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    stream: Any = None,
    backward: bool = False,
) -> list[CacheKey]:
    """Compiles what the same call to `topk_gating` needs, at any token count."""
    rule = gating.Rule(top_k, scoring, renormalize, groups, top_groups, scale)
    wanted = [gating.check(logits, bias, rule)]
    if backward:
        ids, weights = (ArraySpec((1, top_k), dtype) for dtype in ("int32", "float32"))
        wanted.append(
            gating.check_backward(logits, ids, weights, weights, scoring, renormalize, scale)
        )
    wanted = [request._replace(tokens=1) for request in wanted]
    return [job() for _, job in _jobs(wanted, range(1, 2), parse_stream(stream))]


def warmup_grouped_matmul(
    max_rows: int,
    weights: Any,
    *,
    input_dtype: Any = None,
    ends_dtype: Any = "int32",
    allow_large_weights: bool = False,
    backward: bool = False,
) -> report.WarmupReport:
    """Warms `grouped_matmul` for every row count up to `max_rows`, and raises if anything fails."""
    count, stack = (
        checks.count("max_rows", max_rows, checks.I32_MAX),
        formats.checked("weights", weights)[0],
    )
    (experts, n, k), dtype = (
        stack.shape,
        row_dtypes(stack)[0] if input_dtype is None else input_dtype,
    )
    rows, gradient = ArraySpec((count, k), dtype), ArraySpec((count, n), dtype)
    call = grouped.Call(rows, weights, ArraySpec((experts,), ends_dtype), allow_large_weights)
    wanted = [grouped.check(call)]
    if backward:
        call = call if stack.format.is_trainable else call._replace(rows=None)
        wanted.append(grouped.check_backward(call, gradient, True))
    return report.run(_jobs(wanted, range(1, count + 1), None)).check()


def _backward_passes(call: Call) -> Iterator[Request]:
    """Between them, these launch the kernels of any choice of gradients."""
    (tokens, top_k, *_), given = call.routes, call.operands
    dtype = arrays.require("input", given.input).dtype
    height = call.stack("weights")[0].shape[1]
    preactivations = gradient = ArraySpec((tokens * top_k, height), dtype)
    if call.kind == LAYER:
        gradient = ArraySpec((tokens, call.stack("down_weights")[0].shape[1]), dtype)
    possible = Operands(*(x is not None and formats.format_of(x).is_trainable for x in given))
    choices, last = {possible}, "down_weights" if call.kind == LAYER else "weights"
    for flags in product((False, True), repeat=3):
        asked = dict(zip(("input", last, "route_weights"), flags, strict=True))
        choices.add(
            Operands(*(may and asked.get(name, False) for name, may in possible._asdict().items()))
        )
    for wanted in sorted(filter(any, choices)):
        yield passes.check_backward(call, gradient, preactivations, wanted)


def _jobs(wanted: list[Request], tokens: range, stream: Stream | None) -> list[Any]:
    device = common_device([view for request in wanted for view in request.placed()])
    demand, chosen = Demand(), backends.resolve_for_warmup(device, stream)
    for request in wanted:
        if request.tokens:
            demand.add_operation(request.operation, tokens, chosen)
    return demand.jobs()
