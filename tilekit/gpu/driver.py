"""The CUDA driver, through ctypes: it adds nothing to start-up, and the least to a launch."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64
from functools import cache
from typing import Any, NamedTuple

from ..errors import GpuError

_OLDEST_DRIVER = 13000  # CUDA 13.0, which driver 580 brought
_NOT_READY = 600
_MAJOR, _MINOR, _MULTIPROCESSORS = 75, 76, 16
_POINTER_DEVICE = 9
_CAPTURE_RELAXED = 2
_EVENT_WITHOUT_TIMING = 2


class Device(NamedTuple):
    name: str
    architecture: str
    multiprocessors: int

    @property
    def is_hopper_or_newer(self) -> bool:
        return not self.architecture.startswith("sm_8")


@cache
def _load() -> ctypes.CDLL | str:
    """The library, or why it cannot be used."""
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        return f"the NVIDIA driver ({name}) is not installed. Install driver 580 or newer"
    if status := library.cuInit(0):
        return f"the NVIDIA driver found no device ({_explain(library, status)}). Check nvidia-smi"
    version = c_int()
    library.cuDriverGetVersion(byref(version))
    if version.value < _OLDEST_DRIVER:
        supported = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return f"the NVIDIA driver supports only CUDA {supported}. Install driver 580 or newer"
    return library


def library() -> ctypes.CDLL:
    if isinstance(loaded := _load(), str):
        raise GpuError(f"No GPU is usable: {loaded}, or use host arrays and the reference backend.")
    return loaded


def has_device() -> bool:
    return not isinstance(_load(), str)


def _explain(library: ctypes.CDLL, status: int) -> str:
    name, text = c_char_p(), c_char_p()
    library.cuGetErrorName(status, byref(name))
    library.cuGetErrorString(status, byref(text))
    return f"{(name.value or b'error').decode()}: {(text.value or b'%d' % status).decode()}"


def check(what: str, status: int) -> None:
    if status:
        raise GpuError(f"{what} failed with {_explain(library(), status)}.")


def call(name: str, *args: Any) -> None:
    """Integers go as 64 bits, which suits handles, sizes and flags alike."""
    converted = (c_uint64(arg) if isinstance(arg, int) else arg for arg in args)
    check(name, getattr(library(), name)(*converted))


def get(name: str, *args: Any) -> int:
    """Calls a function whose first parameter receives its result."""
    result = c_uint64()
    call(name, byref(result), *args)
    return result.value


@cache
def device(number: int) -> Device:
    if not 0 <= number < (count := get("cuDeviceGetCount")):
        raise GpuError(f"`device` is {number}, and this process sees {count} GPU(s). Choose one.")
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), number)
    major, minor, multiprocessors = (
        get("cuDeviceGetAttribute", attribute, number)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS)
    )
    if major < 8:
        raise GpuError(f"{name.value.decode()} is sm_{major}{minor}. cuTile needs sm_80 or newer.")
    return Device(name.value.decode(), f"sm_{major}{minor}", multiprocessors)


def device_of(address: int) -> int:
    return get("cuPointerGetAttribute", _POINTER_DEVICE, address)


def _context_device() -> int | None:
    number = c_int()
    return None if library().cuCtxGetDevice(byref(number)) else number.value


def current_device() -> int:
    return _context_device() or 0


@cache
def _primary_context(number: int) -> int:
    return get("cuDevicePrimaryCtxRetain", number)


@contextmanager
def on_device(number: int) -> Iterator[None]:
    """Borrows the thread's context if it is on the device, and else the device's primary one."""
    if _context_device() == number:
        yield
        return
    call("cuCtxPushCurrent_v2", _primary_context(number))
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def load_kernel(cubin: bytes, symbol: str) -> int:
    """A handle that launches in any context. It is loaded into the current one now."""
    with outside_capture():
        module = get("cuLibraryLoadData", cubin, None, None, 0, None, None, 0)
        kernel = get("cuLibraryGetKernel", module, symbol.encode())
        get("cuKernelGetFunction", kernel)
    return kernel


def is_capturing(stream: int) -> bool:
    status = c_int()
    call("cuStreamIsCapturing", stream, byref(status))
    return bool(status.value)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows calls that a graph capture in progress would otherwise forbid."""
    mode = c_int(_CAPTURE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def record_event(stream: int) -> int:
    event = get("cuEventCreate", _EVENT_WITHOUT_TIMING)
    call("cuEventRecord", event, stream)
    return event


def has_happened(event: int) -> bool:
    status = library().cuEventQuery(c_uint64(event))
    check("cuEventQuery", 0 if status == _NOT_READY else status)
    return not status
