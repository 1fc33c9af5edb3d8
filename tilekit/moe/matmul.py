"""The routed grouped matmul."""

from enum import Enum
from typing import Any

from ..errors import ArgumentError
from .activation import SWIGLU
from .integrations import dispatch
from .plans.call import ROUTED_ROWS, TOKEN_ROWS, Call, Operands
from .routing import MoeRouting, routes_of


class MoeInputMode(Enum):
    TOKEN_ROWS = "token_rows"
    """The input has a row for each token."""
    ROUTED_ROWS = "routed_rows"
    """The input has a row for each route, as the output of an earlier matmul does."""


def routed_grouped_matmul(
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
) -> Any:
    """Row `r` of the result is route `r`'s input row times its expert's transposed weights.

    `input` is bf16 or fp16 `[rows, in_features]`, `expert_weights` is `[experts, out_features,
    in_features]`, `bias` is `[experts, out_features]`, and `route_weights` is `[tokens, top_k]`.
    The result is `[tokens * top_k, out_features]`, in `out` or in a new array of `input`'s kind.
    On torch tensors it is differentiable.
    """
    operands = Operands(input, expert_weights, bias, route_weights)
    call = Call(kind_of(input_mode), operands, routes_of(routing), allow_large_weights, SWIGLU)
    return dispatch.perform(call, out, stream)


def kind_of(input_mode: Any) -> str:
    if not isinstance(input_mode, MoeInputMode):
        raise ArgumentError(
            f"Argument `input_mode` is {input_mode!r}. Pass MoeInputMode.TOKEN_ROWS or ROUTED_ROWS."
        )
    return TOKEN_ROWS if input_mode is MoeInputMode.TOKEN_ROWS else ROUTED_ROWS
