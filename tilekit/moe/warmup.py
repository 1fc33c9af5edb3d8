"""Warms the MoE calls, for one token count or for all up to a maximum."""

from typing import Any

from .. import backends
from ..arrays import ArraySpec, Stream, parse_stream
from ..core.arguments import common_device
from ..core.keys import CacheKey
from ..errors import ArgumentError
from ..serving import warmup
from . import checks, requests
from .matmul import MoeInputMode, is_by_token
from .routing import MoeRouting, routes_of


def warmup_routed_grouped_matmul(
    input: Any,
    expert_weights: Any,
    routing: MoeRouting,
    input_mode: MoeInputMode,
    route_weights: Any = None,
    *,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> list[CacheKey]:
    """Compiles what the same call to `routed_grouped_matmul` needs. Any array may be a spec."""
    routes, by_token = routes_of(routing), is_by_token(input_mode)
    request = requests.matmul(
        input, expert_weights, routes, by_token, route_weights, out, allow_large_weights
    )
    jobs = _jobs([request], range(request.tokens, request.tokens + 1), parse_stream(stream))
    return [job() for _, job in jobs]


def warmup_token_counts(
    max_tokens: int,
    top_k: int,
    expert_weights: Any,
    input_mode: MoeInputMode | None = None,
    *,
    weighted: bool | None = None,
    down_weights: Any = None,
    ids_dtype: Any = "int32",
    allow_large_weights: bool = False,
) -> warmup.WarmupReport:
    """Warms the routing and the matmul, in parallel, and raises if anything fails.

    `input_mode` and `weighted` (whether there are route weights) default to both. With
    `down_weights`, it warms `expert_layer` in place of the matmul. Weights may be ArraySpecs.
    """
    for name, value in (("max_tokens", max_tokens), ("top_k", top_k)):
        if not hasattr(value, "__index__") or value < 1:
            raise ArgumentError(f"Argument `{name}` is {value!r}. Pass a positive int.")
    axes = ("experts", "out_features", "in_features")
    weights = checks.array("expert_weights", expert_weights, ("bfloat16",), axes)
    experts, _, k = weights.shape
    modes = list(MoeInputMode) if input_mode is None else [input_mode]
    weightings = (False, True) if weighted is None else (weighted,)
    tokens, large = int(max_tokens), allow_large_weights
    ids, scales = (ArraySpec((tokens, top_k), dtype) for dtype in (ids_dtype, "float32"))
    wanted, routes = [requests.route(ids, experts)], routes_of(MoeRouting(ids, experts))
    if down_weights is not None:
        x = ArraySpec((tokens, k), "bfloat16")
        wanted.append(requests.layer(x, expert_weights, down_weights, routes, scales, None, large))
    for by_token in map(is_by_token, modes if down_weights is None else ()):
        x = ArraySpec((tokens if by_token else tokens * top_k, k), "bfloat16")
        wanted += [
            requests.matmul(
                x, expert_weights, routes, by_token, scales if scaled else None, None, large
            )
            for scaled in weightings
        ]
    return warmup.run(_jobs(wanted, range(1, tokens + 1), None)).check()


def _jobs(wanted: list[requests.Request], tokens: range, stream: Stream | None) -> list[warmup.Job]:
    device = common_device([view for request in wanted for view in request.placed()])
    calls = [(request.operation, tokens) for request in wanted if request.tokens]
    return warmup.operation_jobs(calls, backends.resolve_for_warmup(device, stream))
