"""The routed grouped matmul."""

from enum import Enum
from typing import Any

from ..arrays.torch_tensors import is_traced
from ..errors import ArgumentError
from . import execution, requests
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
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """Row `r` of the result is route `r`'s input row times its expert's transposed weights.

    `input` is bf16 `[rows, in_features]`, `expert_weights` is bf16 `[experts, out_features,
    in_features]`, and `route_weights` is float32 `[tokens, top_k]`. All are contiguous. The result
    is bf16 `[tokens * top_k, out_features]`, in `out` or in a new array of `input`'s kind.
    """
    routes, by_token = routes_of(routing), is_by_token(input_mode)
    if is_traced(input):
        from . import torch_ops

        result = torch_ops.matmul(
            input, expert_weights, route_weights, *routes[1:4], by_token, allow_large_weights
        )
        return result if out is None else out.copy_(result)
    request = requests.matmul(
        input, expert_weights, routes, by_token, route_weights, out, allow_large_weights
    )
    result = execution.run(request, stream)["out"]
    return result if out is None else out


def is_by_token(input_mode: Any) -> bool:
    if not isinstance(input_mode, MoeInputMode):
        raise ArgumentError(
            f"Argument `input_mode` is {input_mode!r}. Pass MoeInputMode.TOKEN_ROWS or ROUTED_ROWS."
        )
    return input_mode is MoeInputMode.TOKEN_ROWS
