"""A whole expert layer."""

from typing import Any

from .activation import SWIGLU, Activation, checked
from .integrations import dispatch
from .plans.call import LAYER, Call, Operands
from .routing import MoeRouting, routes_of


def expert_layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    routing: MoeRouting,
    route_weights: Any,
    *,
    activation: Activation = SWIGLU,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """For each token, the weighted sum over its experts of `down(activation(gate_up(x)))`.

    `input` is bf16 or fp16 `[tokens, hidden]`. `gate_up_weights` is `[experts, 2 * inner, hidden]`,
    or `[experts, inner, hidden]` if the activation is not gated, and `down_weights` is `[experts,
    out_features, inner]`. A bias has its weights' first two axes. `route_weights` is `[tokens,
    top_k]`. The result is `[tokens, out_features]`. On torch tensors it is differentiable.
    """
    operands = Operands(
        input, gate_up_weights, gate_up_bias, route_weights, down_weights, down_bias
    )
    call = Call(LAYER, operands, routes_of(routing), allow_large_weights, checked(activation))
    return dispatch.perform(call, out, stream)
