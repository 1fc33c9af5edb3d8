"""A whole expert layer."""

from typing import Any

from ..arrays.torch_tensors import is_traced
from . import execution, requests
from .routing import MoeRouting, routes_of


def expert_layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    routing: MoeRouting,
    route_weights: Any,
    *,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """For each token, the weighted sum over its experts of `down(silu(gate(x)) * up(x))`.

    `input` is bf16 `[tokens, hidden]`. `gate_up_weights` is bf16 `[experts, 2 * inner, hidden]`,
    gate rows first, and `down_weights` is bf16 `[experts, out_features, inner]`. `route_weights`
    is float32 `[tokens, top_k]`. The result is bf16 `[tokens, out_features]`.
    """
    routes, weights = routes_of(routing), (gate_up_weights, down_weights)
    if is_traced(input):
        from . import torch_ops

        result = torch_ops.layer(input, *weights, route_weights, *routes[1:4], allow_large_weights)
        return result if out is None else out.copy_(result)
    request = requests.layer(input, *weights, routes, route_weights, out, allow_large_weights)
    result = execution.run(request, stream)["out"]
    return result if out is None else out
