"""The forward function behind transformers' `experts_implementation="tilekit"`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ....support import caller
from ...activation import SWIGLU, Activation
from ...common import checks
from ...formats import Dense, Format, Fp8
from ...formats.mxfp4 import Mxfp4
from ...plans.call import ROUTED_ROWS, TOKEN_ROWS, Call, Operands
from .. import dispatch
from . import paths
from .code import own_forward
from .paths import EAGER, GROUPED_MM, is_fp8

_told: "WeakKeyDictionary[Any, tuple[str, ...]]" = WeakKeyDictionary()
"""The caveats that each module has warned of."""


class _Projection(NamedTuple):
    format: type[Format]
    arrays: tuple[Tensor, ...]
    bias: Tensor | None
    shape: tuple[int, ...]
    """As [experts, out_features, in_features]."""

    def of(self, experts: slice) -> "_Projection":
        arrays, bias = tuple([array[experts] for array in self.arrays]), self.bias
        shape = len(arrays[0]), *self.shape[1:]
        return _Projection(self.format, arrays, None if bias is None else bias[experts], shape)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    path = paths.choose(module, hidden_states.dtype, hidden_states.device.type)
    if path.caveats and torch.compiler.is_compiling():
        _warn(type(module).__name__, path.caveats)
    elif path.caveats and _told.get(module) != path.caveats:
        _told[module] = path.caveats
        _warn(type(module).__name__, path.caveats)
    if path.kind in (EAGER, GROUPED_MM):
        theirs = paths.generic_forward(is_fp8(module))
        forward = own_forward(type(module)) if path.kind == EAGER else theirs
        return forward(module, hidden_states, top_k_index, top_k_weights)
    make = _fp8_projection if is_fp8(module) else _projection
    first, down = (make(module, name, path.dtype) for name in paths.projections(module))
    x, ids, scales = _as(hidden_states, path.dtype).contiguous(), top_k_index, top_k_weights
    shape = x.shape[0], ids.shape[-1]
    if ids.dim() != 2 or scales.dim() != 2:
        ids, scales = ids.reshape(shape), scales.reshape(shape)
    ids, scales = (
        ids.contiguous(),
        (scales if scales.dtype == x.dtype else scales.float()).contiguous(),
    )
    layer = _normed_experts if getattr(module, "has_post_expert_norm", False) else _experts
    # One call's routed rows must fit i32, and a long prompt's need not.
    most = checks.I32_MAX // (shape[1] * max(*first.shape[1:], down.shape[1]))
    if shape[0] <= most:
        out = layer(module, path.activation, x, ids, scales, first, down)
    else:
        parts = zip(x.split(most), ids.split(most), scales.split(most), strict=True)
        out = torch.cat([layer(module, path.activation, *part, first, down) for part in parts])
    return _as(out, hidden_states.dtype)


@torch.compiler.assume_constant_result
def _warn(name: str, caveats: tuple[str, ...]) -> None:
    caller.warn(f"tilekit does not run these {name} in its usual way. {' '.join(caveats)}")


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Asking costs a tenth of a `to` that does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _projection(module: Any, name: str, dtype: torch.dtype) -> _Projection:
    """Views of the parameters. Only autocast converts them, as it does a Linear's."""
    bias = getattr(module, f"{name}_bias").contiguous() if module.has_bias else None
    if bias is not None and bias.dtype != dtype:
        bias = bias.float()
    if (format := paths.packed_format(module)) is not None:
        return _packed(format, paths.parts_of(module, name), bias)
    weights = _as(getattr(module, name), dtype)
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        weights = weights.contiguous()
    weights = weights.mT if module.is_transposed else weights
    return _Projection(Dense, (weights,), bias, weights.shape)


def _packed(format: type[Format], parts: tuple[Tensor, Tensor], bias: Tensor | None) -> _Projection:
    values, scales = parts
    shape = *values.shape[:2], format.in_features(values)
    return _Projection(format, (values.contiguous(), scales.contiguous()), bias, shape)


def _fp8_projection(module: Any, name: str, dtype: torch.dtype) -> _Projection:
    values, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if values.dtype == torch.int8:
        return _packed(Mxfp4, (values, scales.detach()), None)
    # transformers marks them as trainable, which matters only to a model in training.
    if torch.is_grad_enabled() and not module.training:
        values, scales = values.detach(), scales.detach()
    if module.block_size is None and scales.shape[1] == 2:  # one for the gates and one for the ups
        scales = scales.expand(-1, 2, values.shape[1] // 2).reshape(values.shape[:2])
    return _Projection(Fp8, (values.contiguous(), scales.contiguous()), None, values.shape)


def _normed_experts(
    module: Any, activation: Activation | None, x: Tensor, ids: Tensor, scales: Tensor, *both: Any
) -> Tensor:
    """The norm comes before the weighted sum, so each route goes through as a token of its own."""
    routes, experts = ids.reshape(-1, 1), both[1].shape[0]
    rows = x.repeat_interleave(ids.shape[1], 0)
    rows = _experts(module, activation, rows, routes, scales.new_ones(routes.shape), *both)
    rows = module._apply_post_expert_norm(rows, routes[:, 0].clamp(0, experts - 1))
    scales = scales.masked_fill((ids < 0) | (ids >= experts), 0)
    return (rows.unflatten(0, ids.shape) * scales[:, :, None]).sum(1)


def _experts(
    module: Any,
    activation: Activation | None,
    x: Tensor,
    ids: Tensor,
    scales: Tensor,
    first: _Projection,
    down: _Projection,
) -> Tensor:
    """An id past the last expert, as expert parallelism gives, is an inactive route."""
    experts, most = down.shape[0], checks.MOST_EXPERTS
    if experts > most:
        head, tail = ((first.of(own), down.of(own)) for own in (slice(most), slice(most, None)))
        out = _experts(module, activation, x, ids, scales, *head)
        return out + _experts(module, activation, x, ids - most, scales, *tail)
    gate_up_weights, down_weights = (own.format.from_arrays(own.arrays) for own in (first, down))
    if activation is not None:
        operands = Operands(x, gate_up_weights, first.bias, scales, down_weights, down.bias)
        return dispatch.route_and_perform(ids, experts, operands, activation)
    routes = dispatch.route(ids, experts)

    def matmul(kind: str, *operands: Any) -> Tensor:
        return dispatch.perform(Call(kind, Operands(*operands), routes, True, SWIGLU))

    rows = matmul(TOKEN_ROWS, x, gate_up_weights, first.bias, None)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = matmul(ROUTED_ROWS, rows.to(x.dtype).contiguous(), down_weights, down.bias, scales)
    return rows.unflatten(0, ids.shape).sum(1)
