"""The MoE calls on tensors that are traced, meta or fake: each becomes one of the torch ops."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...arrays.torch_state import spec_of
from ...errors import ArgumentError
from ...ops import torch_op
from ..common import checks
from ..formats import format_of
from ..plans import gating, grouped, passes, routing
from ..plans.call import Call, Operands
from . import torch_grouped_ops, torch_ops, torch_passes  # noqa: F401


def route(ids: Tensor, experts: Any, stream: Any) -> routing.Routes:
    if torch_op.is_checked_now():
        routing.check(spec_of(ids), experts)
    if type(experts) is not int:
        experts = checks.count("num_experts", experts, checks.MOST_EXPERTS)
    tables = torch_op.call("moe_route", stream, (ids, experts), (torch_ops.LAYOUT,))
    tokens, top_k = (*ids.shape, 1, 1)[:2]  # the op refuses any other rank
    return routing.Routes(tokens, top_k, experts, list(tables))


def gate(logits: Tensor, bias: Any, rule: gating.Rule, stream: Any) -> tuple[Tensor, Tensor]:
    _require_tensors("logits", [("bias", bias)])
    if torch_op.is_checked_now():
        gating.check(spec_of(logits), None if bias is None else spec_of(bias), rule)
    top_k, groups, top_groups = (
        own if type(own) is int else checks.count(name, own, checks.MOST_EXPERTS)
        for name, own in (("top_k", rule[0]), ("groups", rule[3]), ("top_groups", rule[4]))
    )
    after = None if bias is None else bias.detach(), groups, top_groups, rule.checked().scale
    return torch_op.call("moe_gate", stream, (logits, top_k, *rule[1:3]), after)


def grouped_matmul(call: grouped.Call, stream: Any) -> Tensor:
    format = format_of(call.weights)
    arrays = format.arrays_of(call.weights)
    _require_tensors(
        "rows", [("ends", call.ends), *zip(format.names_for("weights"), arrays, strict=True)]
    )
    if torch_op.is_checked_now():
        rows, ends, *specs = map(spec_of, (call.rows, call.ends, *arrays))
        grouped.check(grouped.Call(rows, format.from_arrays(specs), ends, call.allow_large_weights))
    torch_passes.refuse_frozen("weights", call.weights)
    tensors = call.rows, *(*arrays, None, None)[:3], call.ends
    return torch_op.call(
        "moe_grouped", stream, (*tensors, format.name, bool(call.allow_large_weights))
    )


def _require_tensors(traced: str, others: Iterable[tuple[str, Any]]) -> None:
    for name, value in others:
        if not (value is None or isinstance(value, Tensor)):
            raise ArgumentError(
                f"Argument `{name}` is a {type(value).__name__}, and `{traced}` is a traced or fake"
                " tensor. Pass a tensor."
            )


def perform(call: Call, out: Any, stream: Any) -> Tensor:
    _require_tensors("input", (*call.named_arrays(), ("out", out)))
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
