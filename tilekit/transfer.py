"""Moves arrays between host and GPU, and allocates arrays of the caller's kind."""

import sys
from typing import Any

import numpy as np

from . import arrays, dtypes
from .arrays import HOST, NOWHERE, View, is_tensor
from .errors import ArgumentError, GpuError
from .gpu import driver, staging, streams


def to_device(array: Any, stream: Any = None) -> Any:
    """A numba-cuda copy of a host array, of any dtype. `stream` is a Numba stream."""
    view = arrays.require("array", array)
    if view.device != HOST:
        raise ArgumentError("Argument `array` is not on the host. Pass a NumPy or CPU torch array.")
    driver.library()
    result = _numba_empty(view.shape, view.dtype, stream or 0)
    if view.span:
        source, target = np.ascontiguousarray(view.on_host()), arrays.require("array", result)
        with driver.on_device(target.device):
            staging.copier(streams.home(target))(target.address, source.ctypes.data, source.nbytes)
    return result


def to_host(array: Any) -> np.ndarray:
    """A NumPy copy of any array, made after the work pending on the array's stream."""
    view = arrays.require("array", array)
    if view.device == NOWHERE:
        raise ArgumentError("Argument `array` is an ArraySpec, which has no data. Pass an array.")
    return (view if view.device == HOST else staging.download([view])[view]).on_host().copy()


def _numba_empty(shape: tuple[int, ...], dtype: str, stream: Any) -> Any:
    try:
        from numba.cuda.cudadrv.devicearray import DeviceNDArray
        from numba.cuda.cudadrv.devices import get_context
    except ImportError:
        raise GpuError("This needs numba-cuda. Install tilekit's `gpu` extra.") from None
    get_context()
    strides = tuple(stride * dtypes.ITEMSIZES[dtype] for stride in arrays.contiguous(shape))
    return DeviceNDArray(shape, strides, dtypes.numpy_dtype(dtype), stream=stream)


def empty_like(model: View, shape: tuple[int, ...], dtype: str) -> Any:
    """A contiguous array of the model's library, on its device and its current stream."""
    owner, cupy = model.owner, sys.modules.get("cupy")
    if is_tensor(owner):
        return owner.new_empty(shape, dtype=dtypes.torch_dtype(dtype))
    if model.device == NOWHERE:
        return arrays.ArraySpec(shape, dtype)
    if model.device == HOST:
        return np.empty(shape, dtypes.numpy_dtype(dtype))
    if cupy and isinstance(owner, cupy.ndarray):
        with owner.device:
            return cupy.empty(shape, dtypes.numpy_dtype(dtype))
    return _numba_empty(shape, dtype, getattr(owner, "stream", None) or 0)
