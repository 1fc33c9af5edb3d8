"""The adapter for torch. It never imports torch: a tensor shows that the program has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import driver
from ..errors import ArgumentError
from . import dtypes
from .holding import written_addresses
from .torch_state import is_tensor
from .view import HOST, Library, Probes, Stream, View, contiguous

_GENERIC_STREAM = ("stream_id", "device_index", "device_type")


class Torch(Library):
    probes = Probes(
        "{0}.data_ptr()",
        ("{0}.dtype", "{0}.shape", "{0}.stride()", "{0}.get_device()", "{0}.is_neg()"),
        lowest_address=1 << 40,  # a tensor whose storage is gone gives its offset
    )

    def owns(self, array: Any) -> bool:
        return is_tensor(array)

    def describe(self, name: str, array: Any) -> View:
        dtype, torch = dtypes.require(name, array.dtype), sys.modules["torch"]
        if array.layout != torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
            kind = "nested" if array.is_nested else array.layout
            raise ArgumentError(
                f"Argument `{name}` is a {kind} tensor on {array.device} without plain storage."
                " Pass a dense CPU or CUDA tensor."
            )
        if array.is_neg():
            raise ArgumentError(
                f"Argument `{name}` has a lazy negation, so its memory does not hold its values."
                f" Pass {name}.resolve_neg()."
            )
        try:
            storage = array.untyped_storage()
            if storage.device.type == "meta":  # a fake tensor
                raise _no_storage(name, array)
            address, base, size = array.data_ptr(), storage.data_ptr(), storage.nbytes()
        except RuntimeError:
            raise _no_storage(name, array) from None
        device, shape = HOST if array.is_cpu else array.get_device(), tuple(array.shape)
        view = View(name, self, array, storage, address, shape, array.stride(), dtype, device)
        if (span := view.span) and not 0 < base <= address <= base + size - span:
            raise _no_storage(name, array)
        return view

    def stream_handle(self, stream: Any) -> int | None:
        if not _is_stream(stream) or stream.device.type != "cuda":
            return None
        fields = {name: getattr(stream, name) for name in _GENERIC_STREAM}
        return sys.modules["torch"].cuda.Stream(**fields).cuda_stream

    def manages_capture(self, stream: Stream | None) -> bool:
        if stream is None or _is_stream(stream.owner):
            return True
        return stream.handle == sys.modules["torch"].cuda.current_stream().cuda_stream

    def base_address(self, view: View) -> Callable[[], int]:
        return view.owner.data_ptr

    def mark_written(self) -> Callable[[Sequence[Any]], None]:
        """Autograd then refuses a backward pass that needs the old values."""
        increment, current_log = sys.modules["torch"]._C._increment_version, written_addresses.get

        def mark(tensors: Sequence[Any]) -> None:
            increment(tensors)
            if (log := current_log()) is not None:
                log += [tensor.data_ptr() for tensor in tensors]

        return mark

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


def _no_storage(name: str, tensor: Any) -> ArgumentError:
    return ArgumentError(
        f"Argument `{name}` is a {type(tensor).__name__} with no memory for its elements: it is a"
        " wrapper, or fake, or transformed, or its storage was freed. Pass the plain tensor, such"
        " as a DTensor's to_local(), or launch inside a tilekit.custom_op."
    )


def _is_stream(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch._C.Stream)
