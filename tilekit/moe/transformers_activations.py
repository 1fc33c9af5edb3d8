"""Says which Activation a transformers experts module computes, if that is certain.

A function is recognised by where its code was defined, which a subclass, a patch or a wrapper
changes. It is then tried once against the formula, in case a release has changed it.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .activation import SWIGLU, Activation, is_finite


class _Gate(NamedTuple):
    """What an `_apply_gate` computes. `limit` and `alpha` name attributes of its module."""

    uses_act_fn: bool = False
    limit: str | None = None
    alpha: str | None = None
    offset: float = 0.0
    interleaved: bool = False


_PLAIN, _CLAMPED = _Gate(uses_act_fn=True), _Gate(uses_act_fn=True, limit="limit")
_SHIFTED = _Gate(limit="swiglu_limit", alpha="swiglu_alpha", offset=1.0)
_GATES = {
    "_default_apply_gate": (_PLAIN,),
    "DeepseekV4Experts._apply_gate": (_CLAMPED,),
    "FP8Experts._apply_gate": (_SHIFTED, _CLAMPED, _PLAIN),
    "Glm5NextTextExperts._apply_gate": (_Gate(limit="swiglu_limit"),),
    "HYV4Experts._apply_gate": (_Gate(limit="swiglu_limit"),),
    "GptOssExperts._apply_gate": (
        _Gate(limit="limit", alpha="alpha", offset=1.0, interleaved=True),
    ),
    "OpenAIPrivacyFilterExperts._apply_gate": (_Gate(limit="limit", alpha="alpha", offset=1.0),),
    "MiniMaxM3VLExperts._apply_gate": (_SHIFTED,),
}
"""Of several forms, a module has the first whose alpha, or else limit, is not None."""
_FUNCTIONS = {
    "SiLU.forward": "silu",
    "SiLUActivation.forward": "silu",
    "GELUTanh.forward": "gelu_tanh",
    "NewGELUActivation.forward": "gelu_tanh",
    "FastGELUActivation.forward": "gelu_tanh",
    "AccurateGELUActivation.forward": "gelu_tanh",
    "ReLUSquaredActivation.forward": "relu2",
}
_TRIAL_LIMIT, _TRIAL_ALPHA = 2.5, 1.3


def recognise(module: Any) -> Activation | None:
    if not module.has_gate:
        function = _function_of(module.act_fn)
        return Activation(function, gated=False) if function else None
    forms = () if "_apply_gate" in module.__dict__ else _known_gate(type(module)._apply_gate)
    for form in forms:
        gate = _Gate(*form)
        if (name := gate.alpha or gate.limit) is None or getattr(module, name) is not None:
            return _with_numbers(gate, module)
    return None


def _with_numbers(gate: _Gate, module: Any) -> Activation | None:
    function = _function_of(module.act_fn) if gate.uses_act_fn else "silu"
    if function == "silu" and gate == _PLAIN:
        return SWIGLU
    limit = getattr(module, gate.limit) if gate.limit else None
    alpha = getattr(module, gate.alpha) if gate.alpha else 1.0
    if not (function and is_finite(alpha)) or (gate.limit and not (is_finite(limit) and limit > 0)):  # type: ignore[operator]
        return None
    return _activation(gate, function, limit, alpha)


def _activation(gate: _Gate, function: str, limit: float | None, alpha: float) -> Activation:
    return Activation(
        function, interleaved=gate.interleaved, limit=limit, alpha=alpha, offset=gate.offset
    )


def _function_of(act_fn: Any) -> str | None:
    if act_fn is functional.silu:
        return "silu"
    if not isinstance(act_fn, torch.nn.Module) or "forward" in act_fn.__dict__:
        return None
    if act_fn._forward_hooks or act_fn._forward_pre_hooks:
        return None
    if act_fn._backward_hooks or act_fn._backward_pre_hooks:
        return None
    return _known_function(type(act_fn), type(act_fn).forward)


# torch.compile runs these two while it traces, and keeps their answers.


@torch.compiler.assume_constant_result
def _known_gate(apply_gate: Callable[..., Tensor]) -> tuple[Any, ...]:
    return tuple(map(tuple, _tried_gate(apply_gate)))


@torch.compiler.assume_constant_result
def _known_function(kind: type, forward: Callable[..., Tensor]) -> str | None:
    return _tried_function(kind, forward)


@cache
def _tried_gate(apply_gate: Callable[..., Tensor]) -> tuple[_Gate, ...]:
    forms = _GATES.get(_origin(apply_gate), ())
    return forms if all(_has_form(apply_gate, gate, forms) for gate in forms) else ()


def _has_form(apply_gate: Callable[..., Tensor], gate: _Gate, forms: tuple[_Gate, ...]) -> bool:
    numbers: dict[str | None, float | None] = {n: None for f in forms for n in (f.limit, f.alpha)}
    numbers |= {gate.limit: _TRIAL_LIMIT, gate.alpha: _TRIAL_ALPHA}
    stand_in = SimpleNamespace(**{name: value for name, value in numbers.items() if name})
    function = "relu2" if gate.uses_act_fn else "silu"
    if gate.uses_act_fn:
        stand_in.act_fn = lambda x: _formula(x, Activation(function, gated=False))
    limit, alpha = _TRIAL_LIMIT if gate.limit else None, _TRIAL_ALPHA if gate.alpha else 1.0
    due = _activation(gate, function, limit, alpha)
    return _computes(lambda x: apply_gate(stand_in, x), due)


@cache
def _tried_function(kind: type, forward: Callable[..., Tensor]) -> str | None:
    origin = _origin(forward)
    if (function := _FUNCTIONS.get(origin)) is None or origin != f"{kind.__qualname__}.forward":
        return None
    return function if _computes(lambda x: kind()(x), Activation(function, gated=False)) else None


def _origin(function: Any) -> str:
    """From the code, since functools.wraps copies a function's own names."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return function.__code__.co_qualname if package in ("torch", "transformers") else ""


def _computes(function: Callable[[Tensor], Tensor], activation: Activation) -> bool:
    """On values of both signs, from near zero to far beyond any limit, in scrambled pairs."""
    steps = torch.arange(1024, dtype=torch.float64, device="cpu")
    x = (steps * 389 % 1024 / 64 - 8).sinh().reshape(16, 64)
    try:
        actual = function(x.clone())
    except (AttributeError, TypeError):  # it needs more than the formula has
        return False
    due = _formula(x, activation)
    return actual.shape == due.shape and torch.allclose(actual, due, rtol=1e-7, atol=1e-9)


def _formula(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x, torch.ones_like(x)
    if activation.gated:
        gate, up = (x[:, ::2], x[:, 1::2]) if activation.interleaved else x.chunk(2, 1)
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    values = {
        "silu": gate * torch.sigmoid(activation.alpha * gate),
        "gelu_tanh": functional.gelu(gate, approximate="tanh"),
        "relu2": gate.relu().square(),
    }
    return values[activation.function] * (up + activation.offset)
