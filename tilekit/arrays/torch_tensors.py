"""The adapter for torch. It never imports torch: a tensor shows that the program has."""

import sys
from collections.abc import Callable
from typing import Any

from .. import driver
from ..errors import ArgumentError
from . import dtypes
from .view import HOST, Library, Probes, Stream, View, contiguous


class Torch(Library):
    probes = Probes(
        "{0}.data_ptr()", ("{0}.dtype", "{0}.shape", "{0}.stride()", "{0}.get_device()")
    )

    def owns(self, array: Any) -> bool:
        return is_tensor(array)

    def describe(self, name: str, array: Any) -> View:
        dtype, torch = dtypes.require(name, array.dtype), sys.modules["torch"]
        if array.layout != torch.strided or array.is_neg() or not (array.is_cpu or array.is_cuda):
            raise ArgumentError(
                f"Argument `{name}` is a {array.layout} tensor on {array.device} without plain"
                " storage. Pass a dense CPU or CUDA tensor."
            )
        device, shape = HOST if array.is_cpu else array.get_device(), tuple(array.shape)
        return View(
            name, self, array, array, array.data_ptr(), shape, array.stride(), dtype, device
        )

    def current_stream(self) -> Callable[[int], int]:
        return sys.modules["torch"]._C._cuda_getCurrentRawStream

    def allocate(
        self, model: View, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        torch, device = sys.modules["torch"], model.device
        own_dtype = getattr(torch, dtype.removesuffix("_"))
        if stream is None or device == HOST or stream.handle == self.current_stream()(device):
            return model.array.new_empty(shape, dtype=own_dtype)
        # The allocator reuses memory in the order of the stream that it was taken on.
        if stream.handle > driver.LEGACY_STREAM:
            own_stream = torch.cuda.ExternalStream(stream.handle, device)
        else:
            own_stream = torch.cuda.default_stream(device)
        with torch.cuda.stream(own_stream):
            return model.array.new_empty(shape, dtype=own_dtype)

    def reshape(self, view: View, shape: tuple[int, ...]) -> Any:
        return view.array.as_strided(shape, contiguous(shape))


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_traced(array: Any) -> bool:
    """Whether torch.compile is tracing a call with this array, which must go through an op."""
    return is_tensor(array) and sys.modules["torch"].compiler.is_compiling()
