"""Sends a matmul or a layer to torch.compile, to autograd, or straight to the kernels."""

from typing import Any

from ..arrays.torch_state import is_recorded, is_tensor, needs_op
from . import passes
from .requests import Call


def perform(call: Call, out: Any, stream: Any) -> Any:
    if needs_op(call.operands.input):
        from . import torch_tracing

        return torch_tracing.perform(call, out, stream)
    is_torch = is_tensor(call.operands.input) and (out is None or is_tensor(out))
    if is_torch and (
        is_recorded(call.operands) or (out is not None and out.grad_fn and is_recorded([out]))
    ):
        from . import torch_autograd

        return torch_autograd.perform(call, out, stream)
    results = passes.forward(call, out, stream)
    return results["out"] if out is None else out
