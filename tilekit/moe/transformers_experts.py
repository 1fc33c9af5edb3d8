"""The forward function behind transformers' `experts_implementation="tilekit"`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import fp8_grouped_mm_experts_forward
from transformers.integrations.moe import grouped_mm_experts_forward

from ..support import caller
from . import checks, dispatch
from .activation import SWIGLU
from .configs import GROUP, scales_shape
from .requests import LAYER, ROUTED_ROWS, TOKEN_ROWS, Call, Operands
from .routing import MoeRouting, routes_of
from .transformers_activations import recognise

_HALF_FLOATS = (torch.bfloat16, torch.float16)


class _Projection(NamedTuple):
    weights: Tensor
    """As [experts, out_features, in_features]."""
    bias: Tensor | None
    scales: Tensor | None = None


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    dtype = _under_autocast(module.down_proj.dtype, hidden_states)
    if dtype not in _HALF_FLOATS:
        _warn_of_dtype(str(dtype))
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    first = _projection(module, "gate_up_proj" if module.has_gate else "up_proj", dtype)
    down = _projection(module, "down_proj", dtype)
    return _forward(module, hidden_states, top_k_index, top_k_weights, dtype, first, down)


def fp8_experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if module.down_proj.element_size() > 1:  # the checkpoint left these experts unquantised
        return experts_forward(module, hidden_states, top_k_index, top_k_weights)
    dtype = _under_autocast(hidden_states.dtype, hidden_states)
    first = _fp8_projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    down = _fp8_projection(module, "down_proj")
    if first is None or down is None or dtype not in _HALF_FLOATS:
        _warn_of_format(f"{module.down_proj.dtype} in blocks of {module.block_size}, on {dtype}")
        return fp8_grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    return _forward(module, hidden_states, top_k_index, top_k_weights, dtype, first, down)


def _under_autocast(dtype: torch.dtype, tensor: Tensor) -> torch.dtype:
    if dtype == torch.float32 and torch.is_autocast_enabled(tensor.device.type):
        return torch.get_autocast_dtype(tensor.device.type)
    return dtype


@torch.compiler.assume_constant_result
def _warn_of_dtype(dtype: str) -> None:
    caller.warn(
        f"These experts are {dtype} and tilekit's kernels take bfloat16 or float16, so"
        " transformers' grouped_mm runs them. Load the model with dtype=torch.bfloat16, or run it"
        " under torch.autocast."
    )


@torch.compiler.assume_constant_result
def _warn_of_format(description: str) -> None:
    caller.warn(
        f"These experts are {description}, so transformers' grouped_mm runs them. tilekit's kernels"
        " take float8_e4m3fn, in blocks of 128 x 128 or with a scale for each matrix, on bfloat16"
        " or float16."
    )


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Asking costs a tenth of a `to` that does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _projection(module: Any, name: str, dtype: torch.dtype) -> _Projection:
    """Views of the parameters. Only autocast converts them, as it does a Linear's."""
    weights = _as(getattr(module, name), dtype)
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        weights = weights.contiguous()
    bias = getattr(module, f"{name}_bias").contiguous() if module.has_bias else None
    if bias is not None and bias.dtype != dtype:
        bias = bias.float()
    return _Projection(weights.mT if module.is_transposed else weights, bias)


def _fp8_projection(module: Any, name: str) -> _Projection | None:
    values, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if values.dtype != torch.float8_e4m3fn:
        return None
    # transformers marks them as trainable, which matters only to a model in training.
    if torch.is_grad_enabled() and not module.training:
        values, scales = values.detach(), scales.detach()
    scales, (experts, n, _) = _as(scales, torch.float32), values.shape
    in_blocks = scales_shape(values.shape, "block")
    if module.block_size is None and scales.shape == (experts, 1, 1):
        scales = scales.flatten()
    elif module.block_size is None and scales.shape == (experts, 2, 1) and name == "gate_up_proj":
        scales = scales.expand(experts, 2, n // 2).reshape(experts, n)
    elif (tuple(module.block_size or ()), scales.shape) != ((GROUP, GROUP), in_blocks):
        return None
    return _Projection(values.contiguous(), None, scales.contiguous())


def _forward(
    module: Any,
    hidden_states: Tensor,
    ids: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    first: _Projection,
    down: _Projection,
) -> Tensor:
    x, shape = _as(hidden_states, dtype).contiguous(), (hidden_states.shape[0], ids.shape[-1])
    if ids.dim() != 2 or scales.dim() != 2:
        ids, scales = ids.reshape(shape), scales.reshape(shape)
    ids = ids.contiguous()
    scales = (scales if scales.dtype == dtype else scales.float()).contiguous()
    # One call's routed rows must fit i32, and a long prompt's need not.
    most = checks.I32_MAX // (shape[1] * max(*first.weights.shape[1:], down.weights.shape[1]))
    if shape[0] <= most:
        out = _experts(module, x, ids, scales, first, down)
    else:
        parts = zip(x.split(most), ids.split(most), scales.split(most), strict=True)
        out = torch.cat([_experts(module, *part, first, down) for part in parts])
    return _as(out, hidden_states.dtype)


def _experts(
    module: Any, x: Tensor, ids: Tensor, scales: Tensor, first: _Projection, down: _Projection
) -> Tensor:
    """An id past the last expert, as expert parallelism gives, is an inactive route."""
    experts, most = down.weights.shape[0], checks.MOST_EXPERTS
    if experts > most:
        head, tail = (
            [_Projection(*(a if a is None else a[own] for a in arrays)) for arrays in (first, down)]
            for own in (slice(most), slice(most, None))
        )
        return _experts(module, x, ids, scales, *head) + _experts(
            module, x, ids - most, scales, *tail
        )
    routes = routes_of(MoeRouting(ids, experts))
    if (activation := recognise(module)) is not None:
        operands = Operands(
            x, first.weights, first.bias, scales, down.weights, down.bias, first.scales, down.scales
        )
        return dispatch.perform(Call(LAYER, operands, routes, True, activation), None, None)

    def matmul(kind: str, rows: Tensor, own: _Projection, weights: Tensor | None) -> Tensor:
        operands = Operands(rows, own.weights, own.bias, weights, scales=own.scales)
        return dispatch.perform(Call(kind, operands, routes, True, SWIGLU), None, None)

    rows = matmul(TOKEN_ROWS, x, first, None)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = matmul(ROUTED_ROWS, rows.to(x.dtype).contiguous(), down, scales)
    return rows.unflatten(0, ids.shape).sum(1)
