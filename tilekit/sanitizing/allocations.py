"""The block of host memory that an array is part of."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from tilekit_reference.sanitizer.contents import Allocation

from ..arrays.torch_state import is_tensor


def find(array: Any) -> Allocation | None:
    """None for an array on a GPU, or of a library that does not tell."""
    while isinstance(array, np.ndarray) and (
        isinstance(array.base, np.ndarray) or is_tensor(array.base)
    ):
        array = array.base
    if isinstance(array, np.ndarray) and array.flags.forc and array.size:
        return Allocation(array, _bytes(array.ctypes.data, array.nbytes))
    if is_tensor(array) and (storage := array.untyped_storage()).device.type == "cpu":
        size = storage.nbytes()
        return Allocation(storage, _bytes(storage.data_ptr(), size)) if size else None
    return None


def _bytes(address: int, size: int) -> np.ndarray:
    interface = {"version": 3, "data": (address, False), "typestr": "|u1", "shape": (size,)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
