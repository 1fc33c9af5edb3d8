"""Which of an experts module's attributes tilekit does not know, and whose code reads them."""

import inspect
from collections.abc import Callable, Collection
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch

_FOUR_BIT_PARTS = "_blocks", "_packed", "_scales"
_HONOURED = frozenset([
    *vars(torch.nn.Module()), "_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel",
    "act_fn", "has_bias", "has_gate", "has_post_expert_norm", "is_transposed", "num_experts",
    "activation_scheme", "block_size", "_deepgemm_disabled", "parametrizations",
    *(
        f"{projection}_proj{part}"
        for projection in ("gate_up", "up", "down")
        for part in ("", "_bias", "_scale_inv", "_activation_scale", *_FOUR_BIT_PARTS)
    ),
])  # fmt: skip
_SIZES = frozenset(["hidden_dim", "hidden_size", "intermediate_dim", "intermediate_size"])
_DESCRIPTIVE = frozenset([
    "config", "forward", "is_concatenated", "layer_idx", "limit", "limit_after_act", "swiglu_alpha",
    "swiglu_limit", "gate_softcap", "up_softcap",
])  # fmt: skip
"""These mean nothing more than what the gate makes of them, unless other code reads them."""
_CALLED_BY_TILEKIT = "_apply_gate", "_apply_post_expert_norm"


class Unknown(NamedTuple):
    """Attributes, by the code that reads them."""

    unread: tuple[str, ...]
    read_by_transformers: tuple[str, ...]
    read_by_the_module: tuple[str, ...]


@cache
def names_in(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those of the attributes and globals that a function uses, and its strings, for `getattr`."""

    def within(code: CodeType) -> list[str]:
        inner = (within(c) if isinstance(c, CodeType) else [c] for c in code.co_consts)
        return [*code.co_names, *(name for some in inner for name in some if isinstance(name, str))]

    return tuple(dict.fromkeys(within(function.__code__)))


def own_forward(kind: Any) -> Callable[..., Any]:
    """What `experts_implementation="eager"` runs."""
    forwards = (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    dispatching = (f for f in forwards if "experts_interface" in _captured(f))
    return inspect.unwrap(next(dispatching, kind.forward))


def _captured(function: Any) -> set[str]:
    own = set(function.__code__.co_freevars) if inspect.isfunction(function) else set()
    return own | _captured(function.__wrapped__) if hasattr(function, "__wrapped__") else own


@cache
def unknown_attributes(kind: type, names: Collection[str], generic: Callable[..., Any]) -> Unknown:
    """`generic` is the forward function of transformers that serves every family."""
    called = [getattr(kind, name) for name in _CALLED_BY_TILEKIT if hasattr(kind, name)]
    honoured = _HONOURED | _SIZES | _reach(kind, called)
    unknown = [name for name in names if name not in honoured]
    theirs, own = _reach(kind, [generic]), _reach(kind, [own_forward(kind)])
    public = (name for name in unknown if name not in _DESCRIPTIVE and not name.startswith("_"))
    return Unknown(
        tuple(name for name in public if name not in theirs | own),
        tuple(name for name in unknown if name in theirs),
        tuple(name for name in unknown if name in own - theirs),
    )


def names_read(kind: type, generic: Callable[..., Any]) -> tuple[str, ...]:
    """Every attribute that could be unknown and change the result."""
    names = _reach(kind, [generic]) | _reach(kind, [own_forward(kind)])
    return tuple(sorted(filter(str.isidentifier, names - _HONOURED)))


def _reach(kind: type, functions: list[Any]) -> set[str]:
    """The names in some functions, and in the methods and neighbouring functions that they use."""
    found: set[str] = set()
    for function in functions:
        if not inspect.isfunction(function := inspect.unwrap(function)):
            continue
        for name in set(names_in(function)) - found:
            found.add(name)
            method, neighbour = getattr(kind, name, None), function.__globals__.get(name)
            if method is not getattr(torch.nn.Module, name, None):
                functions.append(getattr(method, "fget", method))
            elif getattr(neighbour, "__module__", None) == function.__module__:
                functions.append(neighbour)
    return found
