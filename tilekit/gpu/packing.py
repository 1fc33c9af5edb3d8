"""Arguments in cuTile's calling convention, laid out for cuLaunchKernelEx."""

import ctypes
import struct
from collections.abc import Callable, Sequence

import numpy as np

from ..arguments import ArrayList, Scalar
from ..arrays import View
from ..specialization import Specialization
from . import driver

# CUlaunchConfig: grid, block, no shared memory and the stream; then attributes and their count.
_CONFIG, _ATTRIBUTES = "6I8xQ", "QQ"
_SLOT = 8
_FORMATS = {"bool_": "?7x", "int32": "i4x", "int64": "q", "float32": "f4x"}
# A CUlaunchAttribute that turns programmatic stream serialization on.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)


class Packed:
    """A launch's memory: addresses and scalars, the configuration, then shapes and strides.

    `fill(memory, 0, *variables, *grid, 1, 1, 1, stream)` rewrites all but the last.
    """

    def __init__(
        self,
        specialization: Specialization,
        device: int,
        values: Sequence[View | ArrayList | Scalar],
        table_of: Callable[[ArrayList], int] | None = None,
    ) -> None:
        self.device = device
        self.variables: list[float] = []
        sizes: list[list[int]] = []
        for value in values:
            if isinstance(value, Scalar):
                self.variables.append(_representable(value))
                sizes.append([])
            elif isinstance(value, ArrayList):
                assert table_of is not None
                self.variables.append(table_of(value))
                sizes.append([len(value.views)])
            else:
                self.variables.append(value.address)
                sizes.append([*value.shape, *value.strides])

        formats = (_FORMATS[value.dtype] if isinstance(value, Scalar) else "Q" for value in values)
        changing = struct.Struct(f"<{''.join(formats)}{_CONFIG}")
        early = specialization.starts_early and driver.device(device).is_hopper_or_newer
        # Little-endian, so a 64-bit slot also serves an int32 parameter.
        fixed = [ctypes.addressof(_EARLY_START), early, *(size for own in sizes for size in own)]
        self.memory = (ctypes.c_uint64 * (changing.size // _SLOT + len(fixed)))()
        struct.pack_into(f"<{len(fixed)}q", self.memory, changing.size, *fixed)
        self.fill = changing.pack_into

        start = ctypes.addressof(self.memory)
        pointers, next_size = [], start + changing.size + struct.calcsize(_ATTRIBUTES)
        for position, own in enumerate(sizes):
            end = next_size + _SLOT * len(own)
            pointers += [start + _SLOT * position, *range(next_size, end, _SLOT)]
            next_size = end
        self._call = (
            ctypes.byref(self.memory, _SLOT * len(values)),
            ctypes.c_void_p.from_param(specialization.loaded[device]),
            ctypes.byref((ctypes.c_uint64 * len(pointers))(*pointers)),
            None,
        )
        self._launch = driver.library().cuLaunchKernelEx
        self._get_device, self._current = driver.library().cuCtxGetDevice, (ctypes.c_int * 1)()

    def aim(self, grid: tuple[int, int, int], stream: int) -> "Packed":
        self.fill(self.memory, 0, *self.variables, *grid, 1, 1, 1, stream)
        return self

    def launch(self) -> None:
        if self._get_device(self._current) or self._current[0] != self.device:
            with driver.on_device(self.device):
                status = self._launch(*self._call)
        else:
            status = self._launch(*self._call)
        if status:
            driver.check("The launch", status)


def _representable(scalar: Scalar) -> float:
    if scalar.dtype != "float32":
        return scalar.value
    with np.errstate(over="ignore"):
        return float(np.float32(scalar.value))
