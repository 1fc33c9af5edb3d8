"""The adapter for NumPy arrays that a GPU can address: Numba's mapped and managed arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import driver
from ..errors import GpuError
from .cuda_interface import CudaInterface
from .numpy_arrays import NUMPY
from .view import View


class Mapped(CudaInterface):
    has_hooks = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and hasattr(type(array), "__cuda_array_interface__")

    def describe(self, name: str, array: Any) -> View:
        """Slices lose their interface, and computed results keep the type without the memory."""
        view = NUMPY.describe(name, array)
        try:
            device = driver.device_of(view.address)
        except GpuError:
            return view
        stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
        return replace(view, library=self, device=device, stream=stream, is_on_host_too=True)

    def after_use(self, views: Sequence[View], stream: int) -> None:
        """The host may read or write the memory at once, as it may any NumPy array's."""
        if not driver.is_capturing(stream):
            driver.call("cuStreamSynchronize", stream)
