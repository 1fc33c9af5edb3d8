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
from ..serving import warmup
from . import checks, fp8, requests
from .activation import SWIGLU, Activation, checked
from .configs import FP8
from .matmul import MoeInputMode, kind_of
from .requests import LAYER, ROUTED_ROWS, Call, Operands, Request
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
    operands = fp8.operands(input, expert_weights, bias, route_weights)
    call = Call(kind_of(input_mode), operands, routes_of(routing), allow_large_weights, SWIGLU)
    wanted = [requests.forward(call, out)]
    if out is not None and is_recorded(call.operands):
        wanted.append(requests.forward(call))  # the result is then copied to `out`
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
) -> warmup.WarmupReport:
    """Warms the routing and the matmul, in parallel, and raises if anything fails.

    `input_mode` and `weighted` (whether there are route weights) default to both. With
    `down_weights`, it warms `expert_layer` in place of the matmul, and `bias` is its
    `gate_up_bias`. `backward` adds every gradient. Weights and biases may be ArraySpecs.
    `input_dtype` is the weights' unless given, and bfloat16 for FP8 weights.
    """
    tokens = checks.count("max_tokens", max_tokens, checks.I32_MAX)
    top_k = checks.count("top_k", top_k, checks.I32_MAX)
    values, weight_scales = fp8.unpacked(expert_weights)
    weights = checks.stack(
        "expert_weights", values, checks.HALF_FLOATS if weight_scales is None else (FP8,)
    )
    if input_dtype is None:
        stacks = [weights]
        if down_weights is not None:
            stacks.append(arrays.require("down_weights", fp8.unpacked(down_weights)[0]))
        input_dtype = next((s.dtype for s in stacks if s.dtype in checks.HALF_FLOATS), "bfloat16")
    experts, _, k = weights.shape
    ids, scales = (ArraySpec((tokens, top_k), dtype) for dtype in (ids_dtype, route_weights_dtype))
    wanted, routes = [requests.route(ids, experts)], routes_of(MoeRouting(ids, experts))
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
        operands = fp8.operands(
            x, expert_weights, bias, scales if scaled else None, down_weights, down_bias
        )
        call = Call(kind, operands, routes, allow_large_weights, checked(activation))
        wanted.append(requests.forward(call))
        if backward or is_recorded(call.operands):
            wanted.append(requests.forward(call, for_training=True))
        if backward:
            wanted += _backward_passes(call)
    return warmup.run(_jobs(wanted, range(1, tokens + 1), None)).check()


def warmup_topk_gating(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    stream: Any = None,
    backward: bool = False,
) -> list[CacheKey]:
    """Compiles what the same call to `topk_gating` needs, at any token count."""
    wanted = [requests.gating(logits, top_k, scoring, renormalize)._replace(tokens=1)]
    if backward:
        ids, weights = (ArraySpec((1, top_k), dtype) for dtype in ("int32", "float32"))
        wanted.append(requests.gating_backward(wanted[0], ids, weights, weights))
    return [job() for _, job in _jobs(wanted, range(1, 2), parse_stream(stream))]


def _backward_passes(call: Call) -> Iterator[Request]:
    """Between them, these launch the kernels of any choice of gradients."""
    (tokens, top_k, *_), given = call.routes, call.operands
    first = arrays.require("expert_weights", given.weights)
    dtype = arrays.require("input", given.input).dtype
    preactivations = gradient = ArraySpec((tokens * top_k, first.shape[1]), dtype)
    if call.kind == LAYER:
        width = arrays.require("down_weights", given.down_weights).shape[1]
        gradient = ArraySpec((tokens, width), dtype)
    possible = Operands(*(operand is not None for operand in given))
    possible = possible._replace(
        weights=not possible.scales,
        down_weights=possible.down_weights and not possible.down_scales,
        scales=False,
        down_scales=False,
    )
    choices, last = {possible}, "down_weights" if call.kind == LAYER else "weights"
    for flags in product((False, True), repeat=3):
        asked = dict(zip(("input", last, "route_weights"), flags, strict=True))
        choices.add(
            Operands(*(may and asked.get(name, False) for name, may in possible._asdict().items()))
        )
    for wanted in sorted(filter(any, choices)):
        yield requests.backward(call, gradient, preactivations, wanted)


def _jobs(wanted: list[Request], tokens: range, stream: Stream | None) -> list[warmup.Job]:
    device = common_device([view for request in wanted for view in request.placed()])
    calls = [(request.operation, tokens) for request in wanted if request.tokens]
    return warmup.operation_jobs(calls, backends.resolve_for_warmup(device, stream))
