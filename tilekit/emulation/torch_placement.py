"""Which torch tensors are on the pretended GPU.

Every tensor lives on the CPU. Those that the program put on "cuda", or computed from such a
tensor, say that they are there. The mark is on the storage, so that views and parameters share it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..arrays.torch_state import is_tensor
from . import torch_memory, torch_numerics, unwritten
from .mixing import warn_of_mixed_devices

_EMPTY = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def _holder(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # it is sparse, or a wrapper
        return tensor


def is_on_gpu(value: Any) -> bool:
    return is_tensor(value) and hasattr(_holder(value), "_tilekit_cuda")


def put_on_gpu(tensor: Any) -> None:
    if not is_on_gpu(tensor):
        holder = _holder(tensor)
        holder._tilekit_cuda = holder is tensor or torch_memory.Allocation(holder.nbytes())


def tensors(*values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list | dict):
            yield from tensors(*value.values() if isinstance(value, dict) else value)
        elif is_tensor(value):
            yield value


def _note_for_backward(tensor: Any) -> None:
    """Autograd's own tensors bear no mark, so a Python node is told where its gradients are."""
    with contextlib.suppress(RuntimeError):  # a view whose base has changed may not tell
        if tensor.requires_grad and hasattr(node := tensor.grad_fn, "_forward_cls"):
            node._tilekit_cuda = True


def mode(torch: Any) -> Any:
    """The class of the torch function mode that moves calls from "cuda" to the CPU."""
    from torch.utils import _device as default

    tensor_type, gpu = torch.Tensor, torch.device("cuda", 0)
    answers = {
        tensor_type.is_cuda.__get__: True,
        tensor_type.device.__get__: gpu,
        tensor_type.get_device: 0,
    }

    def destination(function: Any, args: Any, kwargs: Any) -> bool | None:
        """Whether the call asks for the GPU, for the CPU, or (None) for neither."""
        if function in (tensor_type.cuda, tensor_type.cpu):
            return function is tensor_type.cuda
        device = kwargs.get("device")
        moves = function in (tensor_type.to, tensor_type.type_as)
        if moves and len(args) > 1 and not isinstance(args[1], torch.dtype):
            if is_tensor(args[1]):
                return is_on_gpu(args[1])
            device = args[1]
        if device is None:
            return None
        return type(device) is int or str(device).partition(":")[0] == "cuda"

    class Placement(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = dict(kwargs or {})
            if torch.compiler.is_compiling() or function is torch.device:
                return function(*args, **kwargs)
            if function in answers and is_on_gpu(args[0]):
                return answers[function]
            if function is tensor_type.type:
                return _typed(torch, *args, **kwargs)
            if function is tensor_type.pin_memory:
                return args[0].clone()
            kwargs.pop("pin_memory", None)
            is_factory = default.CURRENT_DEVICE and function in default._device_constructors()
            if is_factory and kwargs.get("device") is None:
                kwargs["device"] = default.CURRENT_DEVICE
            wanted = destination(function, args, kwargs)
            if function is tensor_type.cuda:
                function, args, kwargs = tensor_type.to, (args[0], "cpu"), {}
            elif wanted and "device" in kwargs:
                kwargs["device"] = "cpu"
            elif wanted and not is_tensor(args[1]):
                args = (args[0], "cpu", *args[2:])
            return _call(torch, function, args, kwargs, wanted)

    return Placement


def _call(torch: Any, function: Any, args: Any, kwargs: Any, wanted: bool | None) -> Any:
    inputs, name = list(tensors(args, kwargs)), getattr(function, "__name__", "")
    on_gpu = list(filter(is_on_gpu, inputs))
    for tensor in on_gpu:
        _note_for_backward(tensor)
    if on_gpu:
        on_host = [tensor for tensor in inputs if not is_on_gpu(tensor)]
        warn_of_mixed_devices(torch, name, args, kwargs, on_host)
    result = (
        torch_numerics.call(torch, function, args, kwargs) if on_gpu else function(*args, **kwargs)
    )
    if wanted is not None and args and result is args[0] and wanted != is_on_gpu(result):
        result = result.clone()  # a move between devices is a copy
        unwritten.carry_over(args[0], result)
    elif wanted and name in ("as_tensor", "asarray") and not inputs:
        result = result.clone()  # it may share a NumPy array's memory
    if name in _EMPTY and is_tensor(result) and "out" not in kwargs and _is_plain(torch, result):
        unwritten.mark(result, name)
    if wanted or (wanted is None and on_gpu):
        # A view of an input stays where that input is.
        held = [_holder(tensor) for tensor in inputs]
        for tensor in tensors(result):
            if not tensor.is_meta and not any(_holder(tensor) is other for other in held):
                put_on_gpu(tensor)
    return result


def _typed(torch: Any, tensor: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
    """Tensor.type, whose names of types say where a tensor is."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda." if is_on_gpu(tensor) else "torch.")
    if isinstance(dtype, torch.dtype):
        return _call(torch, torch.Tensor.type, (tensor, dtype), {}, None)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _call(torch, torch.Tensor.type, (tensor, name.replace(".cuda", "")), {}, ".cuda" in name)


def _is_plain(torch: Any, tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and _holder(tensor) is not tensor
