"""Streams of any library as driver handles."""

from typing import Any

from ..errors import ArgumentError
from .libraries import LIBRARIES
from .view import Stream

_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")


def parse_stream(stream: Any) -> Stream | None:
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
        elif type(stream) is not int:
            known = (library.stream_handle(stream) for library in LIBRARIES)
            handle = next((found for found in known if found is not None), stream)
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
    return Stream(handle, device, stream)
