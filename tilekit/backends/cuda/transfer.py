"""Moves arrays between host and GPU."""

from typing import Any

import numpy as np

from ... import arrays, driver
from ...arrays import HOST, NOWHERE, numba_arrays
from ...errors import ArgumentError
from . import staging, streams


def to_device(array: Any, stream: Any = None) -> Any:
    """A numba-cuda copy of a host array, of any dtype. `stream` is a Numba stream."""
    view = arrays.require("array", array)
    if view.device != HOST:
        raise ArgumentError("Argument `array` is not on the host. Pass a NumPy or CPU torch array.")
    driver.library()
    result = numba_arrays.empty(view.shape, view.dtype, stream or 0)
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
