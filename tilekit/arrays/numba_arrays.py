"""Numba's device arrays: what tilekit allocates where the caller's library cannot."""

from typing import Any

from ..errors import GpuError
from . import dtypes
from .view import contiguous


def empty(shape: tuple[int, ...], dtype: str, stream: Any) -> Any:
    try:
        from numba.cuda.cudadrv.devicearray import DeviceNDArray
        from numba.cuda.cudadrv.devices import get_context
    except ImportError:
        raise GpuError("This needs numba-cuda. Install tilekit's `gpu` extra.") from None
    get_context()
    strides = tuple(stride * dtypes.ITEMSIZES[dtype] for stride in contiguous(shape))
    return DeviceNDArray(shape, strides, dtypes.numpy_dtype(dtype), stream=stream)
