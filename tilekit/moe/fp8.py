"""Fp8Weights: a stack of weights in 8-bit floats, with its scales."""

from dataclasses import dataclass
from typing import Any

from ..arrays.torch_state import needs_op
from . import checks, execution, requests
from .configs import FP8


@dataclass(frozen=True, eq=False)
class Fp8Weights:
    """Stands wherever a stack of weights does. A weight is its value times its scale.

    `values` is float8_e4m3fn `[experts, n, k]`. `scales` is float32: `[experts, ceil(n / 128),
    ceil(k / 128)]` for blocks of 128 x 128, `[experts, n]` for rows, or `[experts]`.
    """

    values: Any
    scales: Any

    def __post_init__(self) -> None:
        if not needs_op(self.values):  # a compiled call checks them when it runs
            checks.scales("scales", self.scales, checks.stack("values", self.values, (FP8,)))

    @classmethod
    def quantize(cls, weights: Any, per: str = "block", *, stream: Any = None) -> "Fp8Weights":
        """Rounds bf16 or fp16 weights where they live, with a scale per "block", "channel" or
        "expert". The results are of their kind."""
        arrays = execution.run(requests.quantizing(weights, per), stream)
        return cls(arrays["values"], arrays["scales"])


def unpacked(weights: Any) -> tuple[Any, Any]:
    """Any stack's values, and its scales or None."""
    return (weights.values, weights.scales) if isinstance(weights, Fp8Weights) else (weights, None)


def operands(
    input: Any,
    weights: Any,
    bias: Any,
    route_weights: Any,
    down_weights: Any = None,
    down_bias: Any = None,
) -> requests.Operands:
    (weights, scales), (down_weights, down_scales) = unpacked(weights), unpacked(down_weights)
    return requests.Operands(
        input, weights, bias, route_weights, down_weights, down_bias, scales, down_scales
    )
