"""torch's "cuda" device, streams and events, served on the CPU."""

import contextlib
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from . import torch_callbacks, torch_memory, torch_placement
from .device import Event, Gpu, NotServedError, Stream, not_served, nothing, synchronize
from .patches import Patches

_IDLE = (
    "_sleep", "empty_cache", "init", "ipc_collect", "reset_accumulated_memory_stats", "set_device",
    "set_per_process_memory_fraction", "set_stream",
)  # fmt: skip
_ACCELERATOR = {
    "current_device_index": "current_device",
    "set_device_index": "set_device",
    **{name: name for name in ("current_stream", "device_count", "empty_cache", "synchronize")},
    **{name: name for name in ("memory_allocated", "max_memory_allocated", "memory_reserved")},
    **{name: name for name in ("max_memory_reserved", "memory_stats", "reset_peak_memory_stats")},
}
_NOT_SERVED = ("CUDAGraph", "MemPool", "graph", "make_graphed_callables")


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: Any = None) -> None:
        super().__init__()


def _generator(real: Any) -> Any:
    class Kind(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    class Generator(metaclass=Kind):
        def __new__(cls, device: Any = "cpu") -> Any:
            return real("cpu")

    return Generator


def _loaded(storage: Any, location: str) -> Any:
    """What torch.load makes of a storage that is due on a GPU."""
    if not location.startswith("cuda"):
        return None
    storage._tilekit_cuda = torch_memory.Allocation(storage.nbytes())
    return storage


def _explaining(start_cuda: Callable[[], None]) -> Callable[[], None]:
    def start() -> None:
        token = torch_callbacks.compiling_for_cpu.set(True)  # or CUDA would seem to have started
        try:
            start_cuda()
        except (AssertionError, RuntimeError) as error:
            raise NotServedError.of("This call, which needs a real CUDA context,") from error
        finally:
            torch_callbacks.compiling_for_cpu.reset(token)

    return start


def install(patches: Patches, torch: Any, gpu: Gpu) -> None:
    # Dynamo lists torch's functions by identity when it is imported, so it must see the real ones.
    importlib.import_module("torch._dynamo")
    torch_callbacks.install(patches, torch, torch_placement.mode(torch))
    properties = SimpleNamespace(
        name=gpu.name,
        gcnArchName=gpu.name,
        major=gpu.major,
        minor=gpu.minor,
        total_memory=gpu.memory,
        multi_processor_count=gpu.multiprocessors,
        L2_cache_size=gpu.l2_bytes,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_bytes,
        shared_memory_per_multiprocessor=gpu.shared_bytes + 1024,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=1 << 16,
        is_integrated=0,
        is_multi_gpu_board=0,
        warp_size=32,
    )
    answers: dict[str, Any] = {
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_device_properties": properties,
        "current_stream": Stream.null,
        "default_stream": Stream.null,
        "memory_summary": "",
        **dict.fromkeys(_IDLE),
    }
    # Both devices draw from the CPU's generator.
    generator = torch.default_generator
    stand_ins = {
        **{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
        **torch_memory.functions(gpu.memory),
        "is_initialized": lambda: not torch_callbacks.compiling_for_cpu.get(),
        "Stream": Stream,
        "ExternalStream": Stream,
        "stream": Stream,
        "Event": Event,
        "device": _Device,
        "device_of": _Device,
        "synchronize": synchronize,
        "default_generators": (generator,),
        "initial_seed": generator.initial_seed,
        "manual_seed": lambda seed: nothing(generator.manual_seed(int(seed))),
        "manual_seed_all": lambda seed: nothing(generator.manual_seed(int(seed))),
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda new_state, device="cuda": nothing(generator.set_state(new_state)),
        "set_rng_state_all": lambda new_states: nothing(generator.set_state(new_states[0])),
        "_lazy_init": _explaining(torch.cuda._lazy_init),
        "is_available": lambda: not torch_callbacks.compiling_for_cpu.get(),
        **{name: not_served(f"torch.cuda.{name}") for name in _NOT_SERVED},
    }
    for name, stand_in in stand_ins.items():
        patches.attribute(torch.cuda, name, stand_in)
        for module in (torch.cuda.random, torch.cuda.memory):
            if name in module.__all__:
                patches.attribute(module, name, stand_in)
    patches.attribute(torch.Tensor, "record_stream", nothing)
    # Where torch was built for CUDA, these would go round torch.cuda.
    for name, same in _ACCELERATOR.items():
        if hasattr(getattr(torch, "accelerator", None), name) and torch.version.cuda:
            patches.attribute(torch.accelerator, name, getattr(torch.cuda, same))
    for name in ("range_push", "range_pop", "mark"):
        patches.attribute(torch.cuda.nvtx, name, nothing)
    patches.attribute(Stream, "device", torch.device("cuda", 0))
    loaders = [(0, nothing, _loaded), *torch.serialization._package_registry]
    patches.attribute(torch.serialization, "_package_registry", loaders)
    patches.attribute(torch, "Generator", _generator(torch.Generator))
