"""Sends each call to a torch op, to autograd, or straight to the kernels. It needs no torch."""

from typing import Any

from ...arrays.torch_state import is_recorded, is_tensor, needs_op
from ..activation import Activation
from ..formats import format_of
from ..plans import gating, grouped, passes, routing
from ..plans.call import LAYER, Call, Operands


def gate(logits: Any, bias: Any, rule: gating.Rule, stream: Any) -> tuple[Any, Any]:
    if needs_op(logits):
        from . import torch_tracing

        return torch_tracing.gate(logits, bias, rule, stream)
    if is_recorded((logits,)):
        from . import torch_autograd

        return torch_autograd.gate(logits, bias, rule, stream)
    return gating.forward(logits, bias, rule, stream)


def grouped_matmul(call: grouped.Call, stream: Any) -> Any:
    if needs_op(call.rows):
        from . import torch_tracing

        return torch_tracing.grouped_matmul(call, stream)
    format = format_of(call.weights)
    if is_tensor(call.rows) and is_recorded((call.rows, *format.arrays_of(call.weights))):
        from . import torch_autograd

        return torch_autograd.grouped_matmul(call, format, stream)
    return grouped.forward(call, stream=stream).arrays["out"]


def route(ids: Any, experts: Any, stream: Any = None) -> routing.Routes:
    if needs_op(ids):
        from . import torch_tracing

        return torch_tracing.route(ids, experts, stream)
    return routing.route(ids, experts, stream)


def perform(call: Call, out: Any = None, stream: Any = None) -> Any:
    if needs_op(call.operands.input):
        from . import torch_tracing

        return torch_tracing.perform(call, out, stream)
    is_torch = is_tensor(call.operands.input) and (out is None or is_tensor(out))
    if is_torch and (
        is_recorded(call.operands.arrays())
        or (out is not None and out.grad_fn and is_recorded([out]))
    ):
        from . import torch_autograd

        return torch_autograd.perform(call, out, stream)
    results = passes.forward(call, out, stream=stream).arrays
    return results["out"] if out is None else out


def route_and_perform(ids: Any, experts: int, operands: Operands, activation: Activation) -> Any:
    """A layer whose routing serves nothing else."""
    if needs_op(operands.input) or is_recorded(operands.arrays()):
        return perform(Call(LAYER, operands, route(ids, experts), True, activation))
    return passes.forward_with_routing(ids, experts, operands, activation).arrays["out"]
