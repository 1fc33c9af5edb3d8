"""The adapter for any array that has `__cuda_array_interface__`."""

from typing import Any

import numpy as np

from .. import driver, symbolic
from ..errors import ArgumentError
from . import dtypes, numba_arrays
from .view import Library, Stream, View, contiguous, element_strides


class CudaInterface(Library):
    def owns(self, array: Any) -> bool:
        return bool(getattr(array, "__cuda_array_interface__", None))

    def describe(self, name: str, array: Any) -> View:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArgumentError(f"Argument `{name}` is a masked array. Pass its data alone.")
        # The type string cannot tell the 8-bit floats apart.
        dtype = dtypes.name_of(getattr(array, "dtype", None))
        if dtype is None:
            typestr = interface["typestr"]
            dtype = "bfloat16" if typestr[1:] == "V2" else dtypes.require(name, np.dtype(typestr))
        shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
        byte_strides = interface.get("strides")
        strides = element_strides(name, byte_strides, dtype) if byte_strides else contiguous(shape)
        place = address or 0, shape, strides, dtype, self.device_of(array, address)
        return View(name, self, array, array, *place, not read_only, interface.get("stream"))

    def device_of(self, array: Any, address: int) -> int:
        is_numbas = hasattr(symbolic.example_of(array), "__cuda_ndarray__")
        return 0 if is_numbas and driver.device_count() == 1 else _device_of(address)

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        return numba_arrays.empty(shape, dtype, getattr(like, "stream", None) or 0)


@symbolic.opaque
def _device_of(address: int) -> int:
    return driver.device_of(address) if address else driver.current_device()
