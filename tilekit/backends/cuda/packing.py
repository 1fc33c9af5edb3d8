"""The parameters of launches, laid out for cuLaunchKernelEx."""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any

from ... import driver, symbolic
from ...arrays import View
from ...compiler import frontend
from ...core import convention
from ...core.arguments import ArrayList, Scalar, fits_float32
from ...core.backend import Launch
from .cubins import Cubin

# CUlaunchConfig: grid, block, no shared memory and the stream; then attributes and their count.
_CONFIG = (*"IIIIII", "8xQ", "Q", "Q")
_SLOT = 8
# Little-endian, so a 64-bit slot also serves an int32 parameter.
_FORMATS = {"bool_": "?7x", "int32": "q", "int64": "q", "float32": "f4x", "address": "Q"}
# A CUlaunchAttribute that turns programmatic stream serialization on.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
TableOf = Callable[[ArrayList], int]


class Packing:
    """Where some launches' configurations and parameters go in one buffer.

    Those that vary from call to call come first. A value that parameters share has one slot.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self._varying: dict[Any, tuple[str, Any]] = {}
        self._configs: list[tuple[str, Any]] = []
        self._fixed: dict[Any, tuple[str, Any]] = {}
        self._launches: list[tuple[Cubin, list[Any]]] = []

    def add(self, cubin: Cubin, launch: Launch, stream: int, table_of: TableOf) -> None:
        def slot(parameter: convention.Parameter) -> Any:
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
        config = *launch.grid, 1, 1, 1, stream, ctypes.addressof(_EARLY_START), early
        self._configs += zip(_CONFIG, config, strict=True)
        self._launches.append((cubin, list(map(slot, convention.flatten(launch.arguments.values)))))

    def changes(self) -> tuple[Callable[..., None], list[Any]]:
        """`fill` and `values`, such that `fill(buffer, 0, *values)` readies a buffer for a call."""
        fields = [*self._varying.values(), *self._configs[:-2]]
        return _struct_of(fields).pack_into, [value for _, value in fields]

    def allocate(self) -> tuple[Any, ...]:
        """A buffer, and for each launch a function that submits it and returns 0 if it could."""
        fields = [*self._varying.values(), *self._configs, *self._fixed.values()]
        data = _struct_of(fields).pack(*(0 if symbolic.varies(v) else v for _, v in fields))
        buffer = (ctypes.c_uint64 * (len(data) // _SLOT)).from_buffer_copy(data)
        configs = range(_SLOT * len(self._varying), len(data), struct.calcsize("".join(_CONFIG)))
        offsets = dict(zip(self._varying, count(0, _SLOT)))
        offsets |= zip(self._fixed, count(len(data) - _SLOT * len(self._fixed), _SLOT))
        start, submits = ctypes.addressof(buffer), []
        for (cubin, keys), config in zip(self._launches, configs, strict=False):
            slots = [offsets[key] for key in keys]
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

    def _slot(self, dtype: str, value: Any) -> Any:
        value, key = symbolic.folded(value), (dtype, symbolic.identity(value))
        (self._varying if symbolic.varies(value) else self._fixed)[key] = _FORMATS[dtype], value
        return key


def _struct_of(fields: list[tuple[str, Any]]) -> struct.Struct:
    return struct.Struct("<" + "".join(format for format, _ in fields))


def packed(
    cubin: Cubin, device: int, launch: Launch, stream: int, table_of: TableOf
) -> Callable[[], None]:
    """A function that makes one launch."""
    (packing := Packing(device)).add(cubin, launch, stream, table_of)
    return partial(submit_on, device, packing.allocate()[1])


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
