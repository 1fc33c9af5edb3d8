"""Decides what runs an experts module of transformers, and says why."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import fp8_grouped_mm_experts_forward
from transformers.integrations.moe import grouped_mm_experts_forward

from ...activation import Activation
from ...formats.fp8 import SCALE_DTYPES
from ...formats.fp8_rounding import GROUP, scales_shape
from .activations import recognise
from .code import names_read, unknown_attributes

FUSED, UNFUSED, GROUPED_MM, EAGER = "fused", "unfused", "grouped_mm", "eager"
_HALF_FLOATS = (torch.bfloat16, torch.float16)
_SCALE_DTYPES = tuple(getattr(torch, name) for name in SCALE_DTYPES)
_RUNNERS = {GROUPED_MM: "transformers' grouped_mm", EAGER: "their own forward method"}


class Path(NamedTuple):
    kind: str
    caveats: tuple[str, ...]
    """What the user should be told, in whole sentences."""
    dtype: Any = None
    """That of the kernels' inputs."""
    activation: Activation | None = None


def is_fp8(module: Any) -> bool:
    """A checkpoint may leave some of its FP8Experts unquantised."""
    return "down_proj_scale_inv" in module._parameters and module.down_proj.element_size() == 1


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def generic_forward(is_fp8: bool) -> Callable[..., Tensor]:
    return fp8_grouped_mm_experts_forward if is_fp8 else grouped_mm_experts_forward


def choose(module: Any, input_dtype: torch.dtype, device_type: str) -> Path:
    quantised, names = is_fp8(module), (*module._parameters, *module._buffers, *module._modules)
    attributes = module.__dict__
    if torch.compiler.is_compiling():  # an older dynamo can look a name up but not list them
        attributes = [name for name in _read(type(module), quantised) if name in attributes]
    unread, theirs, own = _unknown(type(module), (*attributes, *names), quantised)
    dtype = input_dtype if quantised else module.down_proj.dtype
    if dtype == torch.float32 and _is_autocast(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    scheme = module.activation_scheme if quantised else "dynamic"
    if own or theirs:
        obstacle: str | None = f"tilekit does not know their {_quoted(own + theirs)}"
    else:
        obstacle = _fp8_obstacle(module, scheme) if quantised else None
    if obstacle is None and dtype not in _HALF_FLOATS:
        obstacle = (
            f"They compute in {dtype}, and tilekit's kernels take bfloat16 or float16 (load the"
            " model with dtype=torch.bfloat16, or run it under torch.autocast)"
        )
    if obstacle is not None:
        kind = EAGER if own or scheme != "dynamic" else GROUPED_MM
        return Path(kind, (f"{obstacle}, so {_RUNNERS[kind]} runs them.",))
    caveats, activation = [], recognise(module)
    if activation is None:
        name = "_apply_gate" if module.has_gate else "act_fn"
        caveats.append(
            f"Their `{name}` is overridden, hooked or no formula that tilekit can fuse, so it runs"
            " in torch between two routed matmuls."
        )
    if scheme == "static":
        caveats.append("Their `activation_scheme` is static, and tilekit's scales are dynamic.")
    if unread:
        caveats.append(
            f"tilekit does not know their {_quoted(unread)}, which no forward pass reads."
        )
    return Path(UNFUSED if activation is None else FUSED, tuple(caveats), dtype, activation)


def _is_autocast(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join([f"`{name}`" for name in names])


@torch.compiler.assume_constant_result
def _unknown(kind: type, names: tuple[str, ...], is_fp8: bool) -> tuple[Any, ...]:
    return tuple(unknown_attributes(kind, names, generic_forward(is_fp8)))


@torch.compiler.assume_constant_result
def _read(kind: type, is_fp8: bool) -> tuple[str, ...]:
    return names_read(kind, generic_forward(is_fp8))


def _fp8_obstacle(module: Any, scheme: Any) -> str | None:
    if scheme not in ("dynamic", "static"):
        return f"tilekit does not know their `activation_scheme`, {scheme}"
    if module.has_bias or getattr(module, "is_transposed", False):
        return "tilekit does not know FP8 experts with `is_transposed` or `has_bias`"
    for name in projections(module):
        values, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        if values.dtype != torch.float8_e4m3fn:
            return f"Their `{name}` is {values.dtype}, and tilekit's kernels take float8_e4m3fn"
        if scales.dtype not in _SCALE_DTYPES:
            return f"tilekit does not know scales of {scales.dtype}, as in their `{name}_scale_inv`"
        if module.block_size is None:
            is_known = scales.shape[1:] == (1, 1) or (
                scales.shape[1:] == (2, 1) and name == "gate_up_proj"
            )
        else:
            due = (GROUP, GROUP), scales_shape(values.shape, "block")
            is_known = (tuple(module.block_size), scales.shape) == due
        if not is_known:
            return (
                f"Their `{name}_scale_inv` is {tuple(scales.shape)} for blocks of"
                f" {module.block_size}, and tilekit's kernels take blocks of 128 x 128 or a scale"
                " for each matrix"
            )
    return None
