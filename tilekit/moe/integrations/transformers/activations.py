"""Says which Activation a transformers experts module computes, if that is certain.

Only the code of torch and of transformers is trusted, which a subclass, a patch or a wrapper is
not. It is then tried once against each formula, so a new family is fused if its gate is known.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import permutations, product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from ...activation import SWIGLU, Activation, is_finite
from .code import names_in

_FUNCTIONS = {
    "SiLU.forward": "silu",
    "SiLUActivation.forward": "silu",
    "GELUTanh.forward": "gelu_tanh",
    "NewGELUActivation.forward": "gelu_tanh",
    "FastGELUActivation.forward": "gelu_tanh",
    "AccurateGELUActivation.forward": "gelu_tanh",
    "ReLUSquaredActivation.forward": "relu2",
}
_TRIAL_NUMBERS = 2.5, 1.3, 3.7, 0.9, 5.1, 1.9
_ROLES = (), ("limit",), ("alpha",), ("limit", "alpha"), ("gate_cap", "up_cap")
"""The sets of an Activation's numbers that a gate may take from its module."""

Outline = tuple[Any, ...]
"""A method, then the name, kind and value of each attribute that it reads. A positive number is
there by its position in a list, so that one trial serves every value."""


def recognise(module: Any) -> Activation | None:
    if not module.has_gate:
        function = _function_of(module.act_fn)
        return Activation(function, gated=False) if function else None
    numbers: list[float] = []
    if (outline := _outline(module, "_apply_gate", numbers)) is None:
        return None
    if (form := _known_form(outline)) is None:
        return None
    settings = {**dict(form[0]), **{role: numbers[position] for role, position in form[1]}}
    return Activation(**settings) if settings else SWIGLU


def _outline(owner: Any, method: str, numbers: list[float]) -> Outline | None:
    own, function = owner.__dict__, getattr(type(owner), method)
    if method in own or (names := _trusted_names(function)) is None:
        return None
    attributes = []
    for name in names:
        if name in owner._parameters or name in owner._buffers:
            return None
        if name not in own and name not in owner._modules:
            continue  # it belongs to a tensor or to torch, or else the trial fails
        value, kind = getattr(owner, name), "constant"
        if is_finite(value) and value > 0:
            numbers.append(value)
            kind, value = "number", len(numbers) - 1
        elif not (value is None or isinstance(value, int | float)):
            if (known := _function_of(value)) is not None:
                kind, value = "function", known
            elif _is_plain(value) and (inner := _outline(value, "forward", numbers)) is not None:
                kind, value = "module", inner
            else:
                return None
        attributes.append((name, kind, value))
    return function, *attributes


def _is_plain(module: Any) -> bool:
    return (
        isinstance(module, torch.nn.Module)
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def _function_of(act_fn: Any) -> str | None:
    if act_fn is functional.silu:
        return "silu"
    return _known_function(type(act_fn), type(act_fn).forward) if _is_plain(act_fn) else None


# torch.compile runs these three while it traces, and keeps their answers.


@torch.compiler.assume_constant_result
def _trusted_names(function: Callable[..., Tensor]) -> tuple[str, ...] | None:
    return names_in(function) if _origin(function) else None


@torch.compiler.assume_constant_result
def _known_form(outline: Outline) -> tuple[Any, Any] | None:
    return _tried_form(outline)


@torch.compiler.assume_constant_result
def _known_function(kind: type, forward: Callable[..., Tensor]) -> str | None:
    return _tried_function(kind, forward)


@cache
def _tried_form(outline: Outline) -> tuple[Any, Any] | None:
    """The Activation's settings that are not its defaults, and the position of each number."""
    with _disable_current_modes():  # a fake mode would leave the trial without values
        return _first_form(outline)


def _first_form(outline: Outline) -> tuple[Any, Any] | None:
    used: list[int] = []
    try:
        actual = _stand_in(outline, used)(_trial_rows())
    except Exception:  # it needs more than an outline has
        return None
    for settings, roles in _forms(used):
        try:
            numbers: dict[str, Any] = {role: _TRIAL_NUMBERS[at] for role, at in roles}
            due = Activation(**settings, **numbers)
        except ValueError:
            continue
        if _equals(actual, due):
            defaults = vars(SWIGLU)
            return tuple(pair for pair in settings.items() if pair[1] != defaults[pair[0]]), roles
    return None


def _stand_in(outline: Outline, used: list[int]) -> Callable[..., Tensor]:
    (function, *attributes), owner = outline, SimpleNamespace()
    for name, kind, value in attributes:
        if kind == "number":
            used.append(value)
            value = _TRIAL_NUMBERS[value]
        elif kind == "function":
            value = lambda x, known=value: _formula(x, Activation(known, gated=False))  # noqa: E731
        elif kind == "module":
            value = _stand_in(value, used)
        setattr(owner, name, value)
    return lambda *rows: function(owner, *rows)


def _forms(positions: list[int]) -> Iterator[tuple[dict[str, Any], tuple[tuple[str, int], ...]]]:
    choices = {
        "function": ("silu", "gelu_tanh", "relu2"),
        "interleaved": (False, True),
        "offset": (0.0, 1.0),
        "limit_after": (False, True),
    }
    for values, roles in product(product(*choices.values()), _ROLES):
        for chosen in permutations(positions, len(roles)):
            yield dict(zip(choices, values, strict=True)), tuple(zip(roles, chosen, strict=True))


@cache
def _tried_function(kind: type, forward: Callable[..., Tensor]) -> str | None:
    origin = _origin(forward)
    if (function := _FUNCTIONS.get(origin)) is None or origin != f"{kind.__qualname__}.forward":
        return None
    with _disable_current_modes():
        is_equal = _equals(kind()(_trial_rows()), Activation(function, gated=False))
    return function if is_equal else None


def _origin(function: Any) -> str:
    """From the code, since functools.wraps copies a function's own names."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return function.__code__.co_qualname if package in ("torch", "transformers") else ""


def _trial_rows() -> Tensor:
    """Values of both signs, from near zero to beyond float16, in scrambled pairs."""
    steps = torch.arange(1024, dtype=torch.float64, device="cpu")
    return ((steps * 389 % 1024 / 512 - 1) * 12).sinh().float().double().reshape(16, 64)


def _equals(actual: Tensor, activation: Activation) -> bool:
    """Some gates compute in float32."""
    due = _formula(_trial_rows(), activation)
    return actual.shape == due.shape and torch.allclose(actual, due, rtol=1e-5, atol=1e-9)


def _formula(x: Tensor, activation: Activation) -> Tensor:
    def capped(values: Tensor, cap: float | None) -> Tensor:
        return values if cap is None else cap * torch.tanh(values / cap)

    gate, up, limit = x, torch.ones_like(x), activation.limit or torch.inf
    if activation.gated:
        gate, up = (x[:, ::2], x[:, 1::2]) if activation.interleaved else x.chunk(2, 1)
    gate = gate if activation.limit_after else gate.clamp(max=limit)
    first = {
        "silu": capped(gate, activation.gate_cap) * torch.sigmoid(activation.alpha * gate),
        "gelu_tanh": functional.gelu(gate, approximate="tanh"),
        "relu2": gate.relu().square(),
    }[activation.function]
    first = first.clamp(max=limit) if activation.limit_after else first
    return first * (capped(up.clamp(-limit, limit), activation.up_cap) + activation.offset)
