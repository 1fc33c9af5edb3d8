"""The adapter for NumPy."""

from typing import Any

import numpy as np

from . import dtypes
from .view import HOST, Library, Stream, View, element_strides


class NumPy(Library):
    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def describe(self, name: str, array: Any) -> View:
        dtype = dtypes.require(name, array.dtype)
        address, read_only = array.__array_interface__["data"]
        strides = element_strides(name, array.strides, dtype)
        return View(
            name,
            self,
            array,
            array.view(),
            address,
            array.shape,
            strides,
            dtype,
            HOST,
            not read_only,
        )

    def allocate(
        self, model: View, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        return np.empty(shape, dtypes.numpy_dtype(dtype))


NUMPY = NumPy()
