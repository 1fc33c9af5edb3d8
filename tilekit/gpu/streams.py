"""Streams of any library as driver handles, and the ordering between them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..arrays import View, is_tensor
from ..errors import ArgumentError
from . import driver

_LEGACY = 1
_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")


class Stream(NamedTuple):
    handle: int
    device: int | None = None


def parse(stream: Any) -> Stream | None:
    if stream is None or type(stream) is Stream:
        return stream
    handle = stream
    for name in _HANDLE_ATTRIBUTES:
        if (found := getattr(stream, name, None)) is not None:
            handle = found
            break
    else:
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
    if type(handle) is not int:
        if type(handle).__name__ == "c_void_p":
            handle = handle.value or 0
        elif type(handle).__name__ == "CUstream":
            handle = int(handle)
    if type(handle) is not int or handle < 0:
        raise ArgumentError(
            f"`stream` is {stream!r}. Pass a torch, CuPy or Numba stream, a CutileContext or a raw"
            " handle."
        )
    device = getattr(stream, "device_index", None)
    if device is None and (device := getattr(stream, "device_id", -1)) < 0:
        device = None
    return Stream(handle, device)


def current_of(view: View) -> Callable[[int], int] | None:
    """Given a device, the current stream of the array's library, if it has such a thing."""
    if view.device < 0:
        return None
    if is_tensor(view.owner):
        return sys.modules["torch"]._C._cuda_getCurrentRawStream
    if isinstance(view.owner, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return lambda device: sys.modules["cupy"].cuda.get_current_stream(device).ptr
    return None


def home(view: View) -> int:
    """The stream on which work on this array goes by default."""
    if current := current_of(view):
        return current(view.device)
    return view.stream or 0


def choose(stream: Stream | None, views: Sequence[View], device: int) -> int:
    if stream is None:
        on_gpu = [view for view in views if view.device >= 0]
        opinionated = (view for view in on_gpu if view.stream or current_of(view))
        return home(view) if (view := next(opinionated, None)) else 0
    if stream.device not in (None, device):
        raise ArgumentError(
            f"`stream` is on cuda:{stream.device} and the arrays are on cuda:{device}. Pass a"
            " stream of the arrays' device."
        )
    return stream.handle


def order(earlier: int, later: int) -> None:
    """Makes future work on `later` wait for the work already on `earlier`."""
    if (earlier or _LEGACY) == (later or _LEGACY):
        return
    # A graph cannot wait for work outside it, nor the other way round. The legacy stream is never
    # captured, and may not even be asked while another stream is.
    inside = [stream > _LEGACY and driver.is_capturing(stream) for stream in (earlier, later)]
    if inside[0] == inside[1]:
        event = driver.record_event(earlier)
        driver.call("cuStreamWaitEvent", later, event, 0)
        driver.call("cuEventDestroy_v2", event)


def pending(views: Sequence[View], stream: Stream | None) -> set[int]:
    """The streams that a launch must wait for. Whoever names a stream orders torch's work."""
    if stream is None:
        return {home(view) for view in views if view.stream or current_of(view)}
    return {view.stream for view in views if view.stream}
