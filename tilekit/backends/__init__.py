"""The backends, and the one place where a launch's backend is chosen."""

from collections.abc import Callable
from functools import cache

from .. import driver
from ..arrays import NOWHERE, Stream
from ..compiler import frontend
from ..core import modes
from ..core.backend import Backend
from .cuda.backend import CudaBackend


def resolve(device: int, stream: Stream | None = None) -> Backend:
    """The backend that runs a launch whose arrays are on `device`."""
    forced = modes.forced_backend()
    if forced == "cuda" or (not forced and (device >= 0 or (device == NOWHERE and stream))):
        return _cuda(device, stream)
    return _reference()


def resolve_for_warmup(device: int, stream: Stream | None = None) -> list[Backend]:
    """Without arrays or a device to go by, the later launch may be on either backend."""
    if device != NOWHERE or modes.forced_backend() or (stream and stream.device is not None):
        return [resolve(device, stream)]
    return [_reference(), *([_cuda(device, stream)] if driver.has_device() else [])]


def may_use_gpu() -> bool:
    """Asking initialises CUDA, unless the reference backend is forced."""
    return modes.forced_backend() != "reference" and driver.has_device()


def _cuda(device: int, stream: Stream | None) -> Backend:
    number = device if device >= 0 else stream.device if stream else None
    return CudaBackend(number, modes.current.get().target)


def _reference() -> Backend:
    return _reference_class()(modes.effective().target)


@cache
def _reference_class() -> Callable[[str | None], Backend]:
    with frontend.exclusive:  # imported late, since the interpreter is no part of a GPU server
        from .reference import ReferenceBackend
    return ReferenceBackend
