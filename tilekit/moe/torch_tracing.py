"""The MoE calls on tensors that are traced, meta or fake: each becomes one of the torch ops."""

from typing import Any

import torch
from torch import Tensor

from ..arrays import parse_stream
from ..arrays.torch_state import spec_of
from ..errors import ArgumentError
from . import checks, requests, torch_ops, torch_passes
from .requests import Call, Operands


def route(ids: Tensor, experts: Any, stream: Any) -> list[Tensor]:
    if _is_checked_now():
        requests.route(spec_of(ids), experts)
    if type(experts) is not int:
        experts = checks.count("num_experts", experts, checks.MOST_EXPERTS)
    return list(_with_stream("moe_route", stream, (ids, experts), (torch_ops.LAYOUT,)))


def gate(
    logits: Tensor, top_k: Any, scoring: Any, renormalize: Any, stream: Any
) -> tuple[Tensor, Tensor]:
    if _is_checked_now():
        requests.gating(spec_of(logits), top_k, scoring, renormalize)
    if type(top_k) is not int:
        top_k = checks.count("top_k", top_k, checks.MOST_EXPERTS)
    requests.check_scoring(scoring, renormalize)
    return _with_stream("moe_gate", stream, (logits, top_k, scoring, renormalize))


def quantize(weights: Tensor, per: Any, stream: Any) -> tuple[Tensor, Tensor]:
    if _is_checked_now():
        requests.quantizing(spec_of(weights), per)
    return _with_stream("moe_quantize", stream, (weights.detach(), per))


def perform(call: Call, out: Any, stream: Any) -> Tensor:
    for name, value in zip((*call.names, "out"), (*call.operands, out), strict=True):
        if not (value is None or isinstance(value, Tensor)):
            raise ArgumentError(
                f"Argument `{name}` is a {type(value).__name__}, and `input` is a traced or fake"
                " tensor. Pass a tensor."
            )
    if _is_checked_now():
        *specs, checked = (None if x is None else spec_of(x) for x in (*call.operands, out))
        requests.forward(call._replace(operands=Operands(*specs)), checked)
    for_training = torch.is_grad_enabled() and any(
        operand is not None and operand.requires_grad for operand in call.operands
    )
    torch_passes.refuse_fp8_gradients(call)
    flat = torch_ops.flatten(call, None if out is None else out.detach(), for_training)
    result, _ = _with_stream("moe_forward", stream, flat[:-3], flat[-3:])
    return result if out is None else out.copy_(result)


def _is_checked_now() -> bool:
    """A compiled op checks its arguments when it runs. On meta and fake tensors it never does."""
    return not torch.compiler.is_compiling()


def _with_stream(op: str, stream: Any, before: tuple[Any, ...], after: tuple[Any, ...] = ()) -> Any:
    """Dynamo hides a torch stream's handle, and guards the stream only once it is compared."""
    if isinstance(stream, torch.Stream) and stream == stream:
        return _with_torch_stream(op, stream, before, after)
    handle = None if stream is None else parse_stream(stream).handle  # type: ignore[union-attr]
    return getattr(torch.ops.tilekit, op)(*before, handle, *after)


@torch.compiler.allow_in_graph
def _with_torch_stream(
    op: str, stream: Any, before: tuple[Any, ...], after: tuple[Any, ...]
) -> Any:
    return getattr(torch.ops.tilekit, op)(*before, parse_stream(stream).handle, *after)  # type: ignore[union-attr]
