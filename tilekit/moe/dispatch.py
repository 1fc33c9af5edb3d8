"""Sends a matmul or a layer to torch.compile, to autograd, or straight to the kernels."""

from typing import Any

from ..arrays.torch_tensors import is_tensor, is_traced
from . import execution, requests
from .requests import Call


def perform(call: Call, out: Any, stream: Any) -> Any:
    if is_traced(call.operands.input):
        from . import torch_ops

        return torch_ops.perform(call, out, stream)
    if is_tensor(call.operands.input):
        from . import torch_autograd

        if torch_autograd.is_recorded(call.operands) and (out is None or is_tensor(out)):
            return torch_autograd.perform(call, out, stream)
    result = execution.run(requests.forward(call, out), stream)["out"]
    return result if out is None else out
