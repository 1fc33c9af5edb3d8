"""Devices, their contexts, and the kernels loaded on them."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import byref, c_int
from functools import cache
from typing import NamedTuple

from ..errors import GpuError
from .libcuda import call, get, library
from .streams import outside_capture

_MAJOR, _MINOR, _MULTIPROCESSORS = 75, 76, 16
_RATES = 13, 36, 37, 38
_POINTER_DEVICE = 9
_BORROWED = nullcontext()


class Device(NamedTuple):
    name: str
    architecture: str
    multiprocessors: int

    @property
    def is_hopper_or_newer(self) -> bool:
        return not self.architecture.startswith("sm_8")


@cache
def device_count() -> int:
    return get("cuDeviceGetCount")


@cache
def device(number: int) -> Device:
    if not 0 <= number < (count := device_count()):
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


def architectures() -> set[str]:
    """Those of every GPU that this process sees."""
    numbers = range(device_count())
    digits = ([get("cuDeviceGetAttribute", part, n) for part in (_MAJOR, _MINOR)] for n in numbers)
    return {f"sm_{major}{minor}" for major, minor in digits}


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


def on_device(number: int) -> AbstractContextManager[None]:
    """Borrows the thread's context if it is on the device, and else the device's primary one."""
    return _BORROWED if _context_device() == number else _pushed(number)


@contextmanager
def _pushed(number: int) -> Iterator[None]:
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


def unload_kernel(kernel: int) -> None:
    with outside_capture():
        call("cuLibraryUnload", get("cuKernelGetLibrary", kernel))


def rates(number: int) -> tuple[float, float, int]:
    """The peak clock in hertz, the memory's bytes a second, and the size of L2."""
    clock, memory_clock, bus_bits, cache = (get("cuDeviceGetAttribute", a, number) for a in _RATES)
    return clock * 1e3, 2e3 * memory_clock * bus_bits / 8, cache
