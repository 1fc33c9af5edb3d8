"""Arguments in cuTile's calling convention, laid out for cuLaunchKernelEx."""

import ctypes
import struct
from collections.abc import Callable, Sequence

import numpy as np

from ..arguments import ArrayList, Scalar
from ..arrays import View
from . import driver

# CUlaunchConfig: grid, block, no shared memory, stream, no attributes.
_CONFIG = "<6I8xQ16x"
_SLOT = 8
_FORMATS = {"bool_": "?7x", "int32": "i4x", "int64": "q", "float32": "f4x"}


class Packed:
    """A launch's memory. Addresses and scalars can be rewritten; shapes and strides are fixed."""

    def __init__(
        self,
        kernel: int,
        device: int,
        values: Sequence[View | ArrayList | Scalar],
        table_of: Callable[[ArrayList], int] | None = None,
    ) -> None:
        self.device = device
        self.variables: list[float] = []
        fixed: list[int] = []
        formats, is_variable = [_CONFIG], []
        for value in values:
            if isinstance(value, Scalar):
                variable, sizes = _representable(value), []
            elif isinstance(value, ArrayList):
                assert table_of is not None
                variable, sizes = table_of(value), [len(value.views)]
            else:
                variable, sizes = value.address, [*value.shape, *value.strides]
            formats.append(_FORMATS[value.dtype] if isinstance(value, Scalar) else "Q")
            self.variables.append(variable)
            fixed += sizes  # little-endian, so a 64-bit slot also serves an int32 parameter
            is_variable += [True] + [False] * len(sizes)

        layout = struct.Struct("".join(formats))
        self.memory = (ctypes.c_uint64 * (layout.size // _SLOT + len(fixed)))()
        struct.pack_into(f"<{len(fixed)}q", self.memory, layout.size, *fixed)
        start = ctypes.addressof(self.memory)
        following = {True: start + struct.calcsize(_CONFIG), False: start + layout.size}
        pointers = []
        for kind in is_variable:
            pointers.append(following[kind])
            following[kind] += _SLOT
        self.fill = layout.pack_into
        self._call = (
            self.memory,
            ctypes.c_void_p(kernel),
            (ctypes.c_uint64 * len(pointers))(*pointers),
            None,
        )
        self._launch, self._get_device = (
            driver.library().cuLaunchKernelEx,
            driver.library().cuCtxGetDevice,
        )
        self._current = (ctypes.c_int * 1)()

    def aim(self, grid: tuple[int, int, int], stream: int) -> "Packed":
        self.fill(self.memory, 0, *grid, 1, 1, 1, stream, *self.variables)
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
