"""Decides what runs an experts module of transformers, and says why."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import fp8_grouped_mm_experts_forward
from transformers.integrations.moe import grouped_mm_experts_forward

from ....errors import ArgumentError
from ...activation import Activation
from ...formats import Format, mxfp4
from ...formats.fp8 import SCALE_DTYPES
from ...formats.fp8_quantizer import scales_shape
from ...formats.fp8_rounding import GROUP
from ...formats.int4 import Int4
from ...formats.mxfp4 import Mxfp4
from .activations import recognise
from .code import names_read, unknown_attributes

NAME = "tilekit"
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


def uses_the_interface(module: Any) -> bool:
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def packed_format(module: Any) -> type[Format] | None:
    """That of experts which tilekit's quantizer loaded."""
    if "down_proj" in module._parameters:
        return None
    if "down_proj_blocks" in module._parameters:
        return Mxfp4
    return Int4 if "down_proj_packed" in module._parameters else None


def parts_of(module: Any, projection: str) -> tuple[Tensor, Tensor]:
    values = "blocks" if "down_proj_blocks" in module._parameters else "packed"
    return getattr(module, f"{projection}_{values}"), getattr(module, f"{projection}_scales")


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
    is_packed = packed_format(module) is not None
    dtype = input_dtype if quantised or is_packed else module.down_proj.dtype
    if dtype == torch.float32 and _is_autocast(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    scheme = module.activation_scheme if quantised else "dynamic"
    if own or theirs:
        obstacle: str | None = f"tilekit does not know their {_quoted(own + theirs)}"
    else:
        obstacle = _fp8_obstacle(module, scheme) if quantised else None
    caveats = []
    if is_packed and obstacle is not None:
        raise ArgumentError(
            f"{obstacle}, and nothing else reads them in four bits. Load the checkpoint without"
            f' experts_implementation="{NAME}".'
        )
    if is_packed and dtype not in _HALF_FLOATS:
        caveats.append(f"Their input is {dtype}, and is rounded to bfloat16 for the kernels.")
        dtype = torch.bfloat16
    if obstacle is None and dtype not in _HALF_FLOATS:
        obstacle = (
            f"They compute in {dtype}, and tilekit's kernels take bfloat16 or float16 (load the"
            " model with dtype=torch.bfloat16, or run it under torch.autocast)"
        )
    if obstacle is not None:
        kind = EAGER if own or scheme != "dynamic" else GROUPED_MM
        return Path(kind, (f"{obstacle}, so {_RUNNERS[kind]} runs them.",))
    activation = recognise(module)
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
        if values.dtype == torch.int8:  # DeepSeek V4's MXFP4
            due = *values.shape[:2], values.shape[2] * 2 // mxfp4.GROUP
            if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) and scales.shape == due:
                continue
            return f"Their `{name}` is packed, and its scales are not an E8M0 for each 32 weights"
        if values.dtype != torch.float8_e4m3fn:
            return f"Their `{name}` is {values.dtype}, and tilekit's kernels take float8_e4m3fn"
        if scales.dtype not in _SCALE_DTYPES:
            return f"tilekit does not know scales of {scales.dtype}, as in their `{name}_scale_inv`"
        if module.block_size is None:
            is_known = scales.shape[1:] == (1, 1) or (
                scales.shape[1:] == (2, 1) and name == "gate_up_proj"
            )
        else:
            blocks = (GROUP, GROUP), scales_shape(values.shape, "block")
            is_known = (tuple(module.block_size), scales.shape) == blocks
        if not is_known:
            return (
                f"Their `{name}_scale_inv` is {tuple(scales.shape)} for blocks of"
                f" {module.block_size}, and tilekit's kernels take blocks of 128 x 128 or a scale"
                " for each matrix"
            )
    return None
