"""The modules of the stand-in for CuPy, as the names that each holds."""

import contextlib
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from . import timing, unwritten
from .cupy_arrays import Device, Function, ndarray, on_device
from .device import Event, Gpu, NotServedError, Stream, not_served, nothing, synchronize

Contents = tuple[ModuleType | None, dict[str, Any]]
"""The module of NumPy that lends its names, and the names that are added or changed."""
_KERNELS = ("ElementwiseKernel", "RawKernel", "RawModule", "ReductionKernel")


def borrowed(module: str, lender: ModuleType | None, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if lender is None or not hasattr(lender, name):
        raise NotServedError.of(f"{module}.{name}")
    found = getattr(lender, name)
    return Function(found) if callable(found) and not isinstance(found, type) else found


def _empty(name: str) -> Callable[..., Any]:
    def allocate(*args: Any, **kwargs: Any) -> Any:
        unwritten.mark(array := Function(getattr(np, name))(*args, **kwargs), name)
        return array

    return allocate


def _moved(convert: Callable[..., Any]) -> Callable[..., Any]:
    def move(a: Any, *args: Any, blocking: bool = False, **kwargs: Any) -> Any:
        result = convert(a, *args, **kwargs)
        if isinstance(a, ndarray) and result.base is not None:
            return a if result.__array_interface__ == a.__array_interface__ else on_device(result)
        return on_device(result.copy(order="K") if result is a else result)  # it was on the host

    return move


def _with_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy's samplers take a dtype where NumPy's do not."""

    def sample(*args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        return on_device(np.asarray(Function(function)(*args, **kwargs), dtype))

    return sample


class _Sampler:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._source, name)
        return Function(found) if name in ("seed", "shuffle") else _with_dtype(found)


def _random() -> dict[str, Any]:
    shared, names = _Sampler(np.random), {*np.random.__all__} & {*dir(np.random.RandomState)}
    samplers = {name: getattr(shared, name) for name in names if "state" not in name}
    return samplers | {
        "RandomState": lambda seed=None: _Sampler(np.random.RandomState(seed)),
        "default_rng": lambda seed=None: _Sampler(np.random.default_rng(seed)),
    }


def _benchmark(
    func: Any, args: Any = (), kwargs: Any = None, n_repeat: int = 1, **options: Any
) -> Any:
    """One call, since the times mean nothing."""
    timing.note()
    started = time.perf_counter()
    func(*args, **kwargs or {})
    times = np.full(n_repeat, time.perf_counter() - started)
    return SimpleNamespace(cpu_times=times, gpu_times=times[None])


def modules(gpu: Gpu) -> dict[str, Contents]:
    properties = {
        "name": gpu.name.encode(),
        "major": gpu.major,
        "minor": gpu.minor,
        "totalGlobalMem": gpu.memory,
        "multiProcessorCount": gpu.multiprocessors,
        "l2CacheSize": gpu.l2_bytes,
        "sharedMemPerBlock": 48 << 10,
        "sharedMemPerBlockOptin": gpu.shared_bytes,
        "sharedMemPerMultiprocessor": gpu.shared_bytes + 1024,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiProcessor": 2048,
        "warpSize": 32,
    }

    class OwnDevice(Device):
        compute_capability = f"{gpu.major}{gpu.minor}"
        mem_info = gpu.memory, gpu.memory
        attributes = {name[0].upper() + name[1:]: value for name, value in properties.items()}  # noqa: RUF012

    pool = SimpleNamespace(
        free_all_blocks=nothing, set_limit=nothing, used_bytes=lambda: 0, total_bytes=lambda: 0
    )
    top = {
        "__version__": "13.0.0",
        "ndarray": ndarray,
        "asnumpy": lambda a, *args, **kwargs: ndarray.get(
            np.asarray(a).view(ndarray), *args, **kwargs
        ),
        "asarray": _moved(np.asarray),
        "asanyarray": _moved(np.asarray),
        "ascontiguousarray": _moved(np.ascontiguousarray),
        "empty": _empty("empty"),
        "empty_like": _empty("empty_like"),
        "fuse": lambda function=None, **options: function or (lambda function: function),
        "get_array_module": lambda *arrays: __import__(
            "cupy" if any(isinstance(array, ndarray) for array in arrays) else "numpy"
        ),
        "get_default_memory_pool": lambda: pool,
        "get_default_pinned_memory_pool": lambda: pool,
        "is_available": lambda: True,
        **{name: not_served(f"cupy.{name}") for name in _KERNELS},
    }
    cuda = {
        "Device": OwnDevice,
        "Event": Event,
        "ExternalStream": Stream,
        "Stream": Stream,
        "get_current_stream": lambda device_id=None: Stream.null,
        "get_device_id": lambda: 0,
        "get_elapsed_time": Event.elapsed_time,
        "is_available": lambda: True,
    }
    runtime = {
        "CUDARuntimeError": type("CUDARuntimeError", (RuntimeError,), {}),
        "deviceSynchronize": synchronize,
        "driverGetVersion": lambda: 13000,
        "getDevice": lambda: 0,
        "getDeviceCount": lambda: 1,
        "getDeviceProperties": lambda device: dict(properties),
        "memGetInfo": lambda: OwnDevice.mem_info,
        "runtimeGetVersion": lambda: 13000,
        "setDevice": nothing,
        "streamSynchronize": synchronize,
    }
    profiler = {"benchmark": _benchmark, "profile": contextlib.nullcontext}
    return {
        "cupy": (np, top),
        "cupy.cuda": (None, cuda),
        "cupy.cuda.device": (None, cuda),
        "cupy.cuda.nvtx": (None, dict.fromkeys(["Mark", "RangePop", "RangePush"], nothing)),
        "cupy.cuda.profiler": (None, dict.fromkeys(["start", "stop"], nothing)),
        "cupy.cuda.runtime": (None, runtime),
        "cupy.cuda.stream": (None, cuda),
        "cupy.fft": (np.fft, {}),
        "cupy.linalg": (np.linalg, {}),
        "cupy.random": (np.random, _random()),
        "cupy.testing": (np.testing, {}),
        "cupyx": (None, {}),
        "cupyx.profiler": (None, profiler),
    }
