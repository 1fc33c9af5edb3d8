"""The MoE calls on tensors that are traced, meta or fake: each becomes one of the torch ops."""

from typing import Any

import torch
from torch import Tensor

from ...arrays.torch_state import spec_of
from ...errors import ArgumentError
from ...ops import torch_op
from ..common import checks
from ..plans import gating, passes, routing
from ..plans.call import Call, Operands
from . import torch_ops, torch_passes


def route(ids: Tensor, experts: Any, stream: Any) -> routing.Routes:
    if torch_op.is_checked_now():
        routing.check(spec_of(ids), experts)
    if type(experts) is not int:
        experts = checks.count("num_experts", experts, checks.MOST_EXPERTS)
    tables = torch_op.call("moe_route", stream, (ids, experts), (torch_ops.LAYOUT,))
    tokens, top_k = (*ids.shape, 1, 1)[:2]  # the op refuses any other rank
    return routing.Routes(tokens, top_k, experts, list(tables))


def gate(
    logits: Tensor, top_k: Any, scoring: Any, renormalize: Any, stream: Any
) -> tuple[Tensor, Tensor]:
    if torch_op.is_checked_now():
        gating.check(spec_of(logits), top_k, scoring, renormalize)
    if type(top_k) is not int:
        top_k = checks.count("top_k", top_k, checks.MOST_EXPERTS)
    gating.check_scoring(scoring, renormalize)
    return torch_op.call("moe_gate", stream, (logits, top_k, scoring, renormalize))


def perform(call: Call, out: Any, stream: Any) -> Tensor:
    for name, value in (*call.named_arrays(), ("out", out)):
        if not (value is None or isinstance(value, Tensor)):
            raise ArgumentError(
                f"Argument `{name}` is a {type(value).__name__}, and `input` is a traced or fake"
                " tensor. Pass a tensor."
            )
    formats, arrays = call.operands.flattened()
    if torch_op.is_checked_now():
        *specs, checked = (None if x is None else spec_of(x) for x in (*arrays, out))
        operands, routes = Operands.unflattened(formats, specs), call.routes._replace(tables=[])
        passes.check_forward(call._replace(operands=operands, routes=routes), checked)
    for_training = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in arrays
    )
    torch_passes.refuse_frozen_formats(call)
    before, after = torch_ops.flatten(call)
    own = None if out is None else out.detach(), for_training
    result, _ = torch_op.call("moe_forward", stream, (*before, *own), after)
    return result if out is None else out.copy_(result)
