"""The adapter for CuPy."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from . import dtypes
from .cuda_interface import CudaInterface
from .view import Stream


class CuPy(CudaInterface):
    def owns(self, array: Any) -> bool:
        return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def device_of(self, array: Any, address: int) -> int:
        return array.data.device_id

    def address_of(self, array: Any) -> int:
        return array.data.ptr

    def current_stream(self) -> Callable[[int], int]:
        return _current_stream

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        with like.device, _made_current(stream, device):
            return sys.modules["cupy"].empty(shape, dtypes.numpy_dtype(dtype))


def _current_stream(device: int) -> int:
    return sys.modules["cupy"].cuda.get_current_stream(device).ptr


def _made_current(stream: Stream | None, device: int) -> AbstractContextManager[Any]:
    """The pool reuses memory in the order of the stream that it was taken on."""
    if stream is None or stream.handle == _current_stream(device):
        return nullcontext()
    cuda = sys.modules["cupy"].cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14
        return cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, stream.handle))
        )
    return cuda.ExternalStream(stream.handle, device)
