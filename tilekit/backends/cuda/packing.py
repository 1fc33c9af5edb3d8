"""The parameters of launches, laid out for cuLaunchKernelEx."""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ... import driver, symbolic
from ...arrays import View
from ...compiler import frontend
from ...core import convention
from ...core.arguments import ArrayList, Scalar, fits_float32
from ...core.backend import Launch
from .cubins import Cubin

# CUlaunchConfig: grid, block, no shared memory and the stream; then attributes and their count.
_CONFIG = "6I8xQQQ"
_SLOT = 8
# Little-endian, so a 64-bit slot also serves an int32 parameter.
_FORMATS = {"bool_": "?7x", "int32": "q", "int64": "q", "float32": "f4x", "address": "Q"}
# A CUlaunchAttribute that turns programmatic stream serialization on.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
TableOf = Callable[[ArrayList], int]


class Packing:
    """Where some launches' configurations and parameters go in one buffer.

    `fill(buffer, 0, *values)` writes them. A value that several parameters share has one slot.
    """

    def __init__(self, device: int) -> None:
        self.device, self.values, self._format = device, list[Any](), "<"
        self._slots: dict[tuple[str, Any], int] = {}
        self._launches: list[tuple[Cubin, int, list[int]]] = []

    def add(self, cubin: Cubin, launch: Launch, stream: int, table_of: TableOf) -> None:
        def slot(parameter: convention.Parameter) -> int:
            if isinstance(parameter, View):
                return self._slot("address", parameter.address)
            if isinstance(parameter, ArrayList):
                return self._slot("address", table_of(parameter))
            if isinstance(parameter, Scalar):
                return self._slot(parameter.dtype, _representable(parameter))
            return self._slot("int64", parameter)

        early = (
            launch.starts_early
            and driver.device(self.device).is_hopper_or_newer
            and frontend.has_dependent_launch(cubin.bytecode_version)
        )
        attributes = ctypes.addressof(_EARLY_START), early
        config = self._append(_CONFIG, *launch.grid, 1, 1, 1, stream, *attributes)
        slots = list(map(slot, convention.flatten(launch.arguments.values)))
        self._launches.append((cubin, config, slots))

    @property
    def fill(self) -> Callable[..., None]:
        return struct.Struct(self._format).pack_into

    def allocate(self) -> tuple[Any, ...]:
        """A buffer, and for each launch a function that submits it and returns 0 if it could."""
        buffer = (ctypes.c_uint64 * (struct.calcsize(self._format) // _SLOT))()
        start, submits = ctypes.addressof(buffer), []
        for cubin, config, slots in self._launches:
            submit = partial(
                _untyped("cuLaunchKernelEx"),
                ctypes.byref(buffer, config),
                ctypes.c_void_p.from_param(cubin.load(self.device)),
                ctypes.byref((ctypes.c_uint64 * len(slots))(*(start + slot for slot in slots))),
                None,
            )
            # With one GPU any context will do, and a thread that has none finds out by failing.
            is_alone = driver.device_count() == 1
            submits.append(submit if is_alone else partial(_if_current, self.device, submit))
        return buffer, *submits

    def _slot(self, dtype: str, value: Any) -> int:
        key = dtype, symbolic.identity(value)
        if key not in self._slots:
            self._slots[key] = self._append(_FORMATS[dtype], value)
        return self._slots[key]

    def _append(self, format: str, *values: Any) -> int:
        offset = struct.calcsize(self._format)
        self._format += format
        self.values += values
        return offset


def packed(
    cubin: Cubin, device: int, launch: Launch, stream: int, table_of: TableOf
) -> Callable[[], None]:
    """A function that makes one launch."""
    (packing := Packing(device)).add(cubin, launch, stream, table_of)
    buffer, submit = packing.allocate()
    packing.fill(buffer, 0, *packing.values)
    return partial(submit_on, device, submit)


def submit_on(device: int, submit: Callable[[], int]) -> None:
    with driver.on_device(device):
        driver.check("The launch", submit())


def _if_current(device: int, submit: Callable[[], int]) -> int:
    current = (ctypes.c_int * 1)()
    return _untyped("cuCtxGetDevice")(current) or current[0] != device or submit()


@cache
def _untyped(name: str) -> Callable[..., int]:
    """A prototype would convert each argument again on every launch."""
    return driver.library()[name]


def _representable(scalar: Scalar) -> float:
    is_too_large = scalar.dtype == "float32" and not fits_float32(scalar.value)
    return scalar.value * math.inf if is_too_large else scalar.value
