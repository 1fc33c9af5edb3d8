"""A launch's parameters, laid out for cuLaunchKernelEx."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from itertools import count

import numpy as np

from ... import driver
from ...arrays import View
from ...compiler import frontend
from ...core import convention
from ...core.arguments import Arguments, ArrayList, Scalar
from .cubins import Cubin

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
        cubin: Cubin,
        device: int,
        arguments: Arguments,
        starts_early: bool,
        table_of: Callable[[ArrayList], int] | None = None,
    ) -> None:
        def variable(value: View | ArrayList | Scalar) -> float:
            if isinstance(value, ArrayList):
                assert table_of is not None
                return table_of(value)
            return value.address if isinstance(value, View) else _representable(value)

        values, parameters = arguments.values, convention.flatten(arguments.values)
        self.device, self.variables = device, list(map(variable, values))
        formats = (_FORMATS[value.dtype] if isinstance(value, Scalar) else "Q" for value in values)
        changing = struct.Struct(f"<{''.join(formats)}{_CONFIG}")
        early = (
            starts_early
            and driver.device(device).is_hopper_or_newer
            and frontend.has_dependent_launch(cubin.bytecode_version)
        )
        # Little-endian, so a 64-bit slot also serves an int32 parameter.
        fixed = [
            ctypes.addressof(_EARLY_START),
            early,
            *(p for p in parameters if isinstance(p, int)),
        ]
        self.memory = (ctypes.c_uint64 * (changing.size // _SLOT + len(fixed)))()
        struct.pack_into(f"<{len(fixed)}q", self.memory, changing.size, *fixed)
        self.fill = changing.pack_into

        start = ctypes.addressof(self.memory)
        variables = count(start, _SLOT)
        sizes = count(start + changing.size + struct.calcsize(_ATTRIBUTES), _SLOT)
        pointers = [next(sizes if isinstance(p, int) else variables) for p in parameters]
        self._submit = partial(
            _untyped("cuLaunchKernelEx"),
            ctypes.byref(self.memory, _SLOT * len(values)),
            ctypes.c_void_p.from_param(cubin.load(device)),
            ctypes.byref((ctypes.c_uint64 * len(pointers))(*pointers)),
            None,
        )
        # With one GPU any context will do, and a thread that has none finds out by failing.
        self.try_launch: Callable[[], int] = (
            self._submit if driver.device_count() == 1 else self._submit_if_current
        )
        """Not 0 if nothing was launched, and `launch` must be called."""
        self._current = (ctypes.c_int * 1)()

    def aim(self, grid: tuple[int, int, int], stream: int) -> "Packed":
        self.fill(self.memory, 0, *self.variables, *grid, 1, 1, 1, stream)
        return self

    def launch(self) -> None:
        with driver.on_device(self.device):
            driver.check("The launch", self._submit())

    def _submit_if_current(self) -> int:
        is_elsewhere = _untyped("cuCtxGetDevice")(self._current) or self._current[0] != self.device
        return is_elsewhere or self._submit()


@cache
def _untyped(name: str) -> Callable[..., int]:
    """A prototype would convert each argument again on every launch."""
    return driver.library()[name]


def _representable(scalar: Scalar) -> float:
    if scalar.dtype != "float32":
        return scalar.value
    with np.errstate(over="ignore"):
        return float(np.float32(scalar.value))
