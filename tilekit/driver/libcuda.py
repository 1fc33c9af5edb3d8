"""Loads libcuda through ctypes, which adds nothing to start-up and the least to a launch."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int
from functools import cache
from typing import Any

from ..errors import GpuError
from .prototypes import PROTOTYPES

_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OLDEST_DRIVER = 13000  # CUDA 13.0, which driver 580 brought


@cache
def _open() -> ctypes.CDLL | None:
    """Opening the library does not initialise CUDA."""
    try:
        return ctypes.CDLL(_NAME)
    except OSError:
        return None


def current_context() -> int:
    """0 if the thread has none. Asking does not initialise CUDA, which would break a later fork."""
    context = ctypes.c_uint64()
    if library := _open():
        library.cuCtxGetCurrent(byref(context))
    return context.value


@cache
def _load() -> ctypes.CDLL | str:
    """The initialised library, or why it cannot be used."""
    if (library := _open()) is None:
        return f"the NVIDIA driver ({_NAME}) is not installed. Install driver 580 or newer"
    if status := library.cuInit(0):
        return f"the NVIDIA driver found no device ({_explain(library, status)}). Check nvidia-smi"
    version = c_int()
    library.cuDriverGetVersion(byref(version))
    if version.value < _OLDEST_DRIVER:
        supported = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return f"the NVIDIA driver supports only CUDA {supported}. Install driver 580 or newer"
    for name, parameters in PROTOTYPES.items():
        getattr(library, name).argtypes = parameters
    return library


@cache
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
    if status := getattr(library(), name)(*args):
        check(name, status)


def get(name: str, *args: Any) -> int:
    """Calls a function whose first parameter receives its result."""
    result = PROTOTYPES[name][0]._type_()
    call(name, result, *args)
    return result.value
