"""The forward function behind transformers' `experts_implementation="tilekit"`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from ..support import caller
from . import checks
from .layer import expert_layer
from .matmul import MoeInputMode, routed_grouped_matmul
from .routing import MoeRouting
from .transformers_activations import recognise

_HALF_FLOATS = (torch.bfloat16, torch.float16)
Projection = tuple[Tensor, Tensor | None]
"""Weights as [experts, out_features, in_features], and their bias."""


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    dtype, device = module.down_proj.dtype, hidden_states.device.type
    if dtype == torch.float32 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    if dtype not in _HALF_FLOATS:
        _warn_of_dtype(str(dtype))
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    first = _projection(module, "gate_up_proj" if module.has_gate else "up_proj", dtype)
    down = _projection(module, "down_proj", dtype)
    x, shape = hidden_states.to(dtype).contiguous(), (hidden_states.shape[0], top_k_index.shape[-1])
    scales = top_k_weights if top_k_weights.dtype == dtype else top_k_weights.float()
    ids, scales = top_k_index.reshape(shape).contiguous(), scales.reshape(shape).contiguous()
    # One call's routed rows must fit i32, and a long prompt's need not.
    most = checks.I32_MAX // (ids.shape[1] * max(*first[0].shape[1:], down[0].shape[1]))
    if x.shape[0] <= most:
        out = _experts(module, x, ids, scales, first, down)
    else:
        parts = zip(x.split(most), ids.split(most), scales.split(most), strict=True)
        out = torch.cat([_experts(module, *part, first, down) for part in parts])
    return out.to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _warn_of_dtype(dtype: str) -> None:
    caller.warn(
        f"These experts are {dtype} and tilekit's kernels take bfloat16 or float16, so"
        " transformers' grouped_mm runs them. Load the model with dtype=torch.bfloat16, or run it"
        " under torch.autocast."
    )


def _projection(module: Any, name: str, dtype: torch.dtype) -> Projection:
    """Views of the parameters. Only autocast converts them, as it does a Linear's."""
    weights = getattr(module, name).to(dtype)
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        weights = weights.contiguous()
    bias = getattr(module, f"{name}_bias").contiguous() if module.has_bias else None
    if bias is not None and bias.dtype != dtype:
        bias = bias.float()
    return weights.mT if module.is_transposed else weights, bias


def _experts(
    module: Any, x: Tensor, ids: Tensor, scales: Tensor, first: Projection, down: Projection
) -> Tensor:
    """An id past the last expert, as expert parallelism gives, is an inactive route."""
    experts, most = down[0].shape[0], checks.MOST_EXPERTS
    if experts > most:
        head, tail = (
            [(weights[own], None if bias is None else bias[own]) for weights, bias in (first, down)]
            for own in (slice(most), slice(most, None))
        )
        return _experts(module, x, ids, scales, *head) + _experts(
            module, x, ids - most, scales, *tail
        )
    routing = MoeRouting(ids, experts)
    if (activation := recognise(module)) is not None:
        return expert_layer(
            x,
            first[0],
            down[0],
            routing,
            scales,
            activation=activation,
            gate_up_bias=first[1],
            down_bias=down[1],
            allow_large_weights=True,
        )
    mode = MoeInputMode.TOKEN_ROWS
    rows = routed_grouped_matmul(
        x, first[0], routing, mode, bias=first[1], allow_large_weights=True
    )
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows, mode = rows.to(x.dtype).contiguous(), MoeInputMode.ROUTED_ROWS
    rows = routed_grouped_matmul(
        rows, down[0], routing, mode, scales, bias=down[1], allow_large_weights=True
    )
    return rows.unflatten(0, ids.shape).sum(1)
