"""The MoE calls under eager autograd, where a Function costs the host less than an op does."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core import modes
from ...ops import torch_op
from ..formats import Format
from ..plans import gating, grouped, passes
from ..plans.call import Call, Operands
from . import torch_passes

_NO_OPERANDS = Operands(None, None, None, None)
_FREED = "tilekit: a backward pass has freed this graph"


def perform(call: Call, out: Tensor | None, stream: Any) -> Tensor:
    torch_passes.refuse_frozen_formats(call)
    if out is not None:
        passes.check_forward(call, out)
    with torch_op.made_current(stream, call.operands.input):
        result = _Experts.apply(call, stream, *call.operands)
        if out is None:
            return result
        if out._is_view() and result.grad_fn:
            result.grad_fn.register_prehook(partial(_note_if_freed, weakref.ref(out._base)))
        _without_history(out).copy_(result)
        return out


def _without_history(out: Tensor) -> Tensor:
    """A reused output would chain every call's graph to the one before.

    A slice shares its history with the rest of its buffer, which needs it until it is freed.
    """
    if not out._is_view():
        return out.detach_() if out.grad_fn else out
    if out._base.grad_fn and _FREED in out._base.grad_fn.metadata:
        return out._base.detach_().as_strided(out.shape, out.stride(), out.storage_offset())
    return out


def _note_if_freed(buffer: "weakref.ref[Tensor]", gradients: Any) -> None:
    is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
    if not is_kept and (whole := buffer()) is not None and whole.grad_fn:
        whole.grad_fn.metadata[_FREED] = True


def gate(logits: Tensor, bias: Any, rule: gating.Rule, stream: Any) -> tuple[Tensor, Tensor]:
    with torch_op.made_current(stream, logits):
        return _Gating.apply(logits, (bias, rule, stream))  # in a tuple, the bias is no input


def grouped_matmul(call: grouped.Call, format: type[Format], stream: Any) -> Tensor:
    if not format.is_trainable:
        torch_passes.refuse_frozen("weights", call.weights)
    with torch_op.made_current(stream, call.rows):
        return _GroupedMatmul.apply(call.rows, call.weights, (call, format, stream))


def forward_and_save(ctx: Any, call: Call, wanted: Sequence[bool], stream: Any) -> Tensor:
    result, preactivations = torch_passes.forward(call, stream)
    ctx.formats, arrays = call.operands.flattened()
    if not torch_passes.needs_input(call.kind, wanted, preactivations is not None):
        arrays = None, *arrays[1:]
    ctx.save_for_backward(preactivations, *[x if isinstance(x, Tensor) else None for x in arrays])
    ctx.others = [None if isinstance(x, Tensor) else x for x in arrays]
    ctx.call, ctx.modes = call._replace(operands=_NO_OPERANDS), modes.current.get()
    return result


def backward_from_saved(ctx: Any, gradient: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    torch_op.refuse_second_order("tilekit.moe")
    preactivations, *tensors = ctx.saved_tensors
    arrays = [other if own is None else own for own, other in zip(tensors, ctx.others, strict=True)]
    call = ctx.call._replace(operands=Operands.unflattened(ctx.formats, arrays))
    with torch_op.as_in_forward(ctx.modes):
        return torch_passes.backward(call, gradient, preactivations, wanted)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, stream: Any, *operands: Any) -> Tensor:
        return forward_and_save(ctx, call, ctx.needs_input_grad[2:], stream)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *backward_from_saved(ctx, gradient, ctx.needs_input_grad[2:])


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rest: tuple[Any, gating.Rule, Any]
    ) -> tuple[Tensor, Tensor]:
        ids, weights = gating.forward(logits, *rest)
        ctx.save_for_backward(logits, ids, weights)
        rule, ctx.modes = rest[1], modes.current.get()
        ctx.options = rule.scoring, rule.renormalize, rule.scale
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        torch_op.refuse_second_order("tilekit.moe")
        with torch_op.as_in_forward(ctx.modes):
            logits, ids, weights = ctx.saved_tensors
            gradient = gating.backward(logits, ids, weights, upstream, *ctx.options)
        return gradient, None


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Any, rest: tuple[grouped.Call, Any, Any]
    ) -> Tensor:
        (call, ctx.format, stream), ctx.modes = rest, modes.current.get()
        kept = rows if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept, call.ends, *ctx.format.arrays_of(weights))
        return grouped.forward(call, stream=stream).arrays["out"]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        torch_op.refuse_second_order("tilekit.moe")
        rows, ends, *arrays = ctx.saved_tensors
        call = grouped.Call(rows, ctx.format.from_arrays(arrays), ends, True)
        with torch_op.as_in_forward(ctx.modes):
            found = torch_passes.grouped_backward(call, gradient, ctx.needs_input_grad[0])
        return *found, None
