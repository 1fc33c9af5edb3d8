"""The adapter for torch. It never imports torch: a tensor shows that the program has."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from .. import driver, symbolic
from ..errors import ArgumentError
from . import dtypes
from .torch_state import accepts_fakes, is_fake, is_tensor
from .view import HOST, NOWHERE, Library, Stream, View

_GENERIC_STREAM = ("stream_id", "device_index", "device_type")
_STORAGE_BITS = 48
"""Made-up addresses of two storages are further apart than any storage is long."""


class Torch(Library):
    def owns(self, array: Any) -> bool:
        return is_tensor(array)

    def describe(self, name: str, array: Any) -> View:
        dtype = dtypes.require(name, array.dtype)
        if array.is_neg():
            raise ArgumentError(
                f"Argument `{name}` has a lazy negation, so its memory does not hold its values."
                f" Pass {name}.resolve_neg()."
            )
        if accepts_fakes.get() and is_fake(array):
            return self._describe_fake(name, array, dtype)
        try:
            # A subclass may be fake, and then warns when it is asked for its address.
            is_plain = array.__class__ in (self._torch.Tensor, self._torch.nn.Parameter)
            # A trace need not ask for the kind of device: it guards on the number of its GPU.
            storage, example = array.untyped_storage(), symbolic.example_of(array)
            if not ((is_cpu := example.is_cpu) or example.is_cuda) or (
                not is_plain and storage.device.type == "meta"
            ):
                raise _no_storage(name, array)
            address, base, layout = array.data_ptr(), storage.data_ptr(), array.shape
            device = HOST if is_cpu else array.get_device()
            view = View(
                name, self, array, storage, address, tuple(layout), array.stride(), dtype, device
            )
        except RuntimeError:
            raise _no_storage(name, array) from None
        if 0 not in layout and not (base and address + view.span <= base + storage.nbytes()):
            raise _no_storage(name, array)
        return view

    def outline(self, name: str, array: Any) -> View:
        dtype = dtypes.require(name, array.dtype)
        example = symbolic.example_of(array)  # a trace asks only what the example answered yes to
        if is_fake(example) and is_fake(array):
            return self._describe_fake(name, array, dtype)
        if not (example.is_cpu or example.is_cuda):
            raise _no_storage(name, array)
        device = HOST if example.is_cpu and array.is_cpu else array.get_device()
        try:
            layout = tuple(array.shape), array.stride()
            return View(name, self, array, None, array.data_ptr(), *layout, dtype, device)
        except RuntimeError:
            raise _no_storage(name, array) from None

    def _describe_fake(self, name: str, array: Any, dtype: str) -> View:
        start = array.untyped_storage()._cdata << _STORAGE_BITS
        address = start + array.storage_offset() * dtypes.ITEMSIZES[dtype]
        layout = tuple(array.shape), array.stride()
        return View(name, self, array, None, address, *layout, dtype, NOWHERE, is_fake=True)

    @cached_property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    def stream_handle(self, stream: Any) -> int | None:
        if not _is_stream(stream) or stream.device.type != "cuda":
            return None
        fields = {name: getattr(stream, name) for name in _GENERIC_STREAM}
        return self._torch.cuda.Stream(**fields).cuda_stream

    def manages_capture(self, stream: Stream | None) -> bool:
        if stream is None or _is_stream(stream.owner):
            return True
        return stream.handle == self._torch.cuda.current_stream().cuda_stream

    def base_address(self, view: View) -> Callable[[], int]:
        return view.owner.data_ptr

    def mark_written(self) -> Callable[[Sequence[Any]], None]:
        """Autograd then refuses a backward pass that needs the old values."""
        return self._torch._C._increment_version

    def current_stream(self) -> Callable[[int], int]:
        return self._torch._C._cuda_getCurrentRawStream

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        torch, own_dtype = self._torch, self._dtype(dtype)
        if stream is None or device < 0 or stream.handle == self.current_stream()(device):
            return like.new_empty(shape, dtype=own_dtype)
        # The allocator reuses memory in the order of the stream that it was taken on.
        with torch.cuda.stream(torch_stream(stream, device)):
            return like.new_empty(shape, dtype=own_dtype)

    def record_allocation(self, *args: Any) -> tuple[Any, Any]:
        like, _, shape, dtype, stream = args
        if stream is not None:
            return super().record_allocation(*args)
        own = like, shape, self._dtype(dtype)
        # torch parses a tuple faster by name than by position.
        array = symbolic.effect("{}.new_empty(size={}, dtype={})", *own, example=True)
        return array, symbolic.effect("{}.data_ptr()", array, example=0)

    def _dtype(self, name: str) -> Any:
        return getattr(self._torch, name.removesuffix("_"))

    def address_of(self, array: Any) -> int:
        return array.data_ptr()


def torch_stream(stream: Stream, device: int) -> Any:
    cuda = sys.modules["torch"].cuda
    is_default = stream.handle <= driver.LEGACY_STREAM
    return cuda.default_stream(device) if is_default else cuda.ExternalStream(stream.handle, device)


def _no_storage(name: str, tensor: Any) -> ArgumentError:
    is_dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    if not (is_dense and (tensor.is_cpu or tensor.is_cuda)):
        return ArgumentError(
            f"Argument `{name}` is a {'nested' if tensor.is_nested else tensor.layout} tensor on"
            f" {tensor.device} without plain storage. Pass a dense CPU or CUDA tensor."
        )
    return ArgumentError(
        f"Argument `{name}` is a {type(tensor).__name__} with no memory for its elements: it is a"
        " wrapper, or fake, or transformed, or its storage was freed. Pass the plain tensor, such"
        " as a DTensor's to_local(), or launch inside a tilekit.custom_op."
    )


def _is_stream(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch._C.Stream)
