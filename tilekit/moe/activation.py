"""What a layer applies between its two projections."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from ..errors import ArgumentError

FUNCTIONS = ("silu", "gelu_tanh", "relu2")
_LARGEST = 3e38
"""Kernels compute in float32."""


@dataclass(frozen=True)
class Activation:
    """`function(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`. The default is SwiGLU.

    "silu" is `x * sigmoid(alpha * x)`, "gelu_tanh" is GELU's tanh approximation, and "relu2" is
    `max(x, 0) ** 2`. The first projection holds all gates and then all ups, or with `interleaved`
    each gate beside its up. If not `gated`, it has no ups and the result is `function(gate)`.

    With `limit_after`, the limit bounds the function's result and not the gate. A cap `c` puts
    `c * tanh(x / c)` in the place of the up, or of the gate outside silu's sigmoid.
    """

    function: str = "silu"
    _: KW_ONLY
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, cure: str) -> None:
            if not holds:
                raise ArgumentError(f"Activation's `{name}` is {getattr(self, name)!r}. {cure}.")

        require("function", self.function in FUNCTIONS, f"Choose one of {', '.join(FUNCTIONS)}")
        for name in ("gated", "interleaved", "limit_after"):
            require(name, isinstance(getattr(self, name), bool), "Pass True or False")
        for name in ("alpha", "offset"):
            require(name, is_finite(getattr(self, name)), "Pass a finite number")
        for name in ("limit", "gate_cap", "up_cap"):
            if (bound := getattr(self, name)) is not None:
                require(
                    name, is_finite(bound) and bound > 0, "Pass a positive finite number, or None"
                )
                require(
                    name, name == "limit" or self.limit is None, "Pass caps or a limit, not both"
                )
        require("limit_after", not self.limit_after or self.limit is not None, "Pass a limit too")
        require("gate_cap", self.function == "silu" or self.gate_cap is None, "Only silu takes one")
        require("alpha", self.function == "silu" or self.alpha == 1, "Only silu takes one")
        for name in ("interleaved", "limit", "offset", "gate_cap", "up_cap"):
            holds = self.gated or not getattr(self, name)
            require(name, holds, "Leave it out, since only a gated activation has it")


def is_finite(number: Any) -> bool:
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    return is_number and -_LARGEST < number < _LARGEST


def checked(activation: Any) -> Activation:
    if not isinstance(activation, Activation):
        raise ArgumentError(
            f"Argument `activation` is {activation!r}. Pass a tilekit.moe.Activation, such as"
            " Activation('gelu_tanh')."
        )
    return activation


SWIGLU = Activation()
