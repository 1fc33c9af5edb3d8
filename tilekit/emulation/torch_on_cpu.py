"""torch's "cuda" device, streams and events, served on the CPU.

Every tensor lives on the CPU. Those that the program put on "cuda", or computed from such a
tensor, say that they are there.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from . import torch_numerics
from .patches import Patches

_NAME = "tilekit reference backend"
_MULTIPROCESSORS = 8


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    """All work is done by the time its launch returns."""

    __init__ = synchronize = wait = _nothing
    time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1e3


class Stream(contextlib.nullcontext[Any]):
    cuda_stream = ptr = 0
    synchronize = wait_stream = wait_event = _nothing
    null: "Stream"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


Stream.null = Stream()


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: Any = None) -> None:
        super().__init__()


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple | list) else (value,)


def _redirection(torch: Any) -> Any:
    gpu = torch.device("cuda", 0)
    answers = {
        torch.Tensor.is_cuda.__get__: True,
        torch.Tensor.device.__get__: gpu,
        torch.Tensor.get_device: 0,
    }

    def names_gpu(value: Any) -> bool:
        return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"

    def is_marked(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and getattr(value, "_tilekit_cuda", False)

    def destination(function: Any, args: Any, kwargs: Any) -> bool | None:
        """Whether the call asks for the GPU, for the CPU, or (None) for neither."""
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return function is torch.Tensor.cuda
        device = kwargs.get("device")
        if function is torch.Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            if isinstance(args[1], torch.Tensor):
                return is_marked(args[1])
            device = args[1]
        return None if device is None else names_gpu(device) or type(device) is int

    class Redirection(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = dict(kwargs or {})
            if function in answers and is_marked(args[0]):
                return answers[function]
            if function is torch.device:
                return function(*args, **kwargs)
            if function is torch.Tensor.record_stream:
                return None
            if function is torch.Tensor.pin_memory:
                return args[0].clone()
            kwargs.pop("pin_memory", None)
            on_gpu = destination(function, args, kwargs)
            if function is torch.Tensor.cuda:
                function, args, kwargs = torch.Tensor.to, (args[0], "cpu"), {}
            elif on_gpu and "device" in kwargs:
                kwargs["device"] = "cpu"
            elif on_gpu and not isinstance(args[1], torch.Tensor):
                args = (args[0], "cpu", *args[2:])
            result = torch_numerics.call(torch, function, args, kwargs)
            inputs = list(_leaves((args, list(kwargs.values()))))
            if on_gpu is None:
                on_gpu = any(map(is_marked, inputs))
            elif args and result is args[0] and on_gpu != is_marked(result):
                result = result.clone()  # a move between devices is a copy
            for tensor in _leaves((result,)) if on_gpu else ():
                if isinstance(tensor, torch.Tensor) and not any(
                    tensor is value for value in inputs
                ):
                    tensor._tilekit_cuda = True
            if function == torch.Tensor.data.__set__:  # how a module moves its parameters
                args[0]._tilekit_cuda = is_marked(args[1])
            return result

    return Redirection


def install(patches: Patches, torch: Any, capability: tuple[int, int]) -> None:
    redirection = _redirection(torch)
    patches.enter_context(redirection())

    # A mode belongs to one thread, and is off inside the calls that it handles, such as backward.
    def start(thread: threading.Thread, original: Any = threading.Thread.start) -> None:
        run = thread.run

        def redirected() -> None:
            with redirection():
                run()

        thread.run = redirected  # type: ignore[method-assign]
        original(thread)

    def backward(
        node: Any, *grads: Any, original: Any = torch.autograd.function.BackwardCFunction.apply
    ) -> Any:
        for grad in _leaves(grads):
            if isinstance(grad, torch.Tensor):
                grad._tilekit_cuda = True
        with redirection():
            return original(node, *grads)

    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> Any:
            return cls.__mro__[1]("cpu")

    patches.attribute(threading.Thread, "start", start)
    patches.attribute(torch.autograd.function.BackwardCFunction, "apply", backward)
    patches.attribute(torch, "Generator", Generator)
    properties = SimpleNamespace(
        name=_NAME,
        major=capability[0],
        minor=capability[1],
        total_memory=16 << 30,
        multi_processor_count=_MULTIPROCESSORS,
        L2_cache_size=1 << 20,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": _NAME,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "current_stream": Stream.null,
        "default_stream": Stream.null,
        "mem_get_info": (16 << 30,) * 2,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        **dict.fromkeys(
            [
                "synchronize",
                "set_device",
                "set_stream",
                "empty_cache",
                "init",
                "reset_peak_memory_stats",
                "_sleep",
            ]
        ),
    }
    for name, answer in answers.items():
        patches.attribute(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    classes = {
        "Stream": Stream,
        "ExternalStream": Stream,
        "stream": Stream,
        "Event": Event,
        "device": _Device,
    }
    for name, stand_in in classes.items():
        patches.attribute(torch.cuda, name, stand_in)
    for name in ("range_push", "range_pop", "mark"):
        patches.attribute(torch.cuda.nvtx, name, _nothing)
