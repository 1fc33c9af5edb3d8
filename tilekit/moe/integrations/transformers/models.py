"""A whole model of transformers: its MoE layers, and a warning about those that are not served."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from ....errors import ArgumentError
from ....support import caller
from . import paths, quantizer
from .experts import experts_forward
from .paths import NAME, uses_the_interface

UNSERVED = "unserved"
_EXPERTS = re.compile(r"(?<!Shared)Experts$")


class ExpertsPath(NamedTuple):
    layer: str
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.path}. {self.reason}"


@functools.cache
def register() -> None:
    for interface in (ExpertsInterface, FP8ExpertsInterface):
        interface.register(NAME, experts_forward)
    register_quantization_config(NAME)(quantizer.FourBitConfig)
    register_quantizer(NAME)(quantizer.FourBitQuantizer)
    # A checkpoint names its own quantizer, and no hook lets a call's options choose another.
    modeling_utils.get_hf_quantizer = _adopting(modeling_utils.get_hf_quantizer)
    # transformers accepts the name for any model, and has no hook that would tell us so.
    _then(PreTrainedModel, "post_init", lambda model: _warn_of_unserved(model, model.config))
    _then(PreTrainedModel, "set_experts_implementation", _after_switch)
    _then(
        HfQuantizer,
        "postprocess_model",
        lambda _, model, **__: _warn_of_unserved(model, model.config),
    )


def _adopting(choose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(choose)
    def chosen(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if quantization_config is None and config._experts_implementation == NAME:
            quantizer.adopt(config)
        return choose(config, quantization_config, *args, **kwargs)

    return chosen


def _then(owner: type, name: str, action: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, name, followed)


def _after_switch(model: Any, experts_implementation: Any) -> None:
    asked = experts_implementation
    if NAME in (asked.values() if isinstance(asked, dict) else [asked]):
        _warn_of_unserved(model, None)


def _warn_of_unserved(model: Any, config: Any) -> None:
    if config is not None and getattr(config, "_experts_implementation", None) != NAME:
        return
    if kinds := {type(m).__name__ for _, m in _layers(model) if not uses_the_interface(m)}:
        caller.warn(
            f'experts_implementation="{NAME}" does nothing for {", ".join(sorted(kinds))}, which do'
            " not use transformers' experts interface. Their own code runs them."
        )


def _layers(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    inner = (found for n, m in module.named_children() for found in _layers(m, f"{name}.{n}"))
    if uses_the_interface(module):
        yield name.lstrip("."), module
    elif served := list(inner):
        yield from served
    elif name.endswith(".experts") or _EXPERTS.search(type(module).__name__):
        yield name.lstrip("."), module


def explain(model: Any, input_dtype: Any) -> list[ExpertsPath]:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"Argument `model` is a {type(model).__name__}. Pass a torch module.")
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point() and p.element_size() > 1)
    input_dtype = input_dtype or next(dtypes, torch.bfloat16)
    return [ExpertsPath(name, *_explained(m, input_dtype)) for name, m in _layers(model)]


def _explained(module: Any, input_dtype: torch.dtype) -> tuple[str, str]:
    if not uses_the_interface(module):
        return UNSERVED, f"{type(module).__name__} does not use transformers' experts interface."
    if (chosen := module.config._experts_implementation) != NAME:
        return UNSERVED, f"Its experts_implementation is {chosen!r}."
    path = paths.choose(module, input_dtype, next(module.parameters()).device.type)
    if path.activation is None:
        return path.kind, " ".join(path.caveats)
    weights = packed.name.upper() if (packed := paths.packed_format(module)) else path.dtype
    if paths.is_fp8(module):
        weights = "MXFP4" if module.down_proj.dtype == torch.int8 else "FP8"
    facts = [f"The kernels run {weights} weights with {path.activation}.", *path.caveats]
    if getattr(module, "has_post_expert_norm", False):
        facts.append("The norm after each expert, and the weighted sum, run in torch.")
    return path.kind, " ".join(facts)
