"""The adapter for NumPy."""

from typing import Any

import numpy as np

from . import dtypes
from .view import HOST, Library, Stream, View, element_strides


class NumPy(Library):
    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def describe(self, name: str, array: Any) -> View:
        plain = np.ndarray.view(array, np.ndarray)
        dtype = dtypes.require(name, plain.dtype)
        address, read_only = plain.__array_interface__["data"]
        layout = plain.shape, element_strides(name, plain.strides, dtype)
        return View(name, self, array, plain, address, *layout, dtype, HOST, not read_only)

    def outline(self, name: str, array: Any) -> View:
        dtype = dtypes.require(name, array.dtype)
        strides = element_strides(name, array.strides, dtype)
        return View(name, self, array, None, 0, array.shape, strides, dtype, HOST)

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        return np.empty(shape, dtypes.numpy_dtype(dtype))


NUMPY = NumPy()
