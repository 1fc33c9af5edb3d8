"""The adapter for any DLPack producer. The capsule is never consumed, so it owns the memory."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import Any

from .. import driver, symbolic
from ..errors import ArgumentError
from . import dtypes, numba_arrays
from .numpy_arrays import NUMPY
from .view import HOST, Library, Stream, View, contiguous

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {6: "bool_", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
# A versioned tensor starts with its version, two pointers and its flags.
_FLAGS_OFFSET, _VERSIONED_OFFSET, _READ_ONLY, _COPIED = 24, 32, 1, 2
_UNORDERED = -1
"""As a stream: the producer need not order anything."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


_MEMORY = (ctypes.c_char * sys.maxsize).from_address(0)
"""All of it, so that `struct` can read at any address."""
_TENSOR = struct.Struct("<QiiiBBHQQQ")
"""A DLTensor: data, device type and id, rank, the dtype's code, bits and lanes, the addresses of
the shape and of the strides, and the offset in bytes."""


class DLPack(Library):
    read_only = "is read-only, or its DLPack export is a copy"
    has_hooks = True

    def owns(self, array: Any) -> bool:
        return hasattr(array, "__dlpack__")

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        if device == HOST:
            return NUMPY.allocate(like, device, shape, dtype, stream)
        return numba_arrays.empty(shape, dtype, 0)

    @symbolic.opaque
    def describe(self, name: str, array: Any) -> View:
        try:
            view = self._export(name, array, stream := _UNORDERED)
        except ArgumentError:  # some producers take every number for a real stream
            view = self._export(name, array, stream := driver.LEGACY_STREAM)
        # Not every producer says that it copies. Two copies cannot share their address.
        if not view.is_copy and 0 not in view.shape:
            second = _capsule(array, {"stream": stream} if view.device >= 0 else {})
            data, *_, offset = _read(second)[1]
            view.is_copy = data + offset != view.address
            view.writable &= not view.is_copy
        return view

    def before_use(self, views: Sequence[View], stream: int) -> None:
        is_capturing = driver.is_capturing(stream)
        for view in views:
            if not is_capturing:  # a graph cannot wait for work outside it
                _capsule(view.array, {"stream": stream or driver.LEGACY_STREAM})
            elif view.is_copy:
                raise view.stale_copy("A CUDA graph")

    def after_use(self, views: Sequence[View], stream: int) -> None:
        """The producer's later work is taken to be on the default stream."""
        driver.order(stream, driver.LEGACY_STREAM)
        driver.keep_alive(views[0].device, stream, [view.owner for view in views])

    def _export(self, name: str, array: Any, stream: int | None) -> View:
        try:
            device_type, _ = array.__dlpack_device__()
            if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
                raise BufferError(f"it is on DLPack device type {device_type}")
            on_gpu = device_type in _CUDA_DEVICES
            capsule = _capsule(array, {"stream": stream} if on_gpu else {})
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(
                f"Argument `{name}` cannot be exported through DLPack: {error}. Pass a whole array"
                " that is on the host or on one CUDA device."
            ) from error
        flags, (data, _, device, rank, code, bits, lanes, shape_at, strides_at, offset) = _read(
            capsule
        )
        shape = _integers(shape_at, rank)
        strides = _integers(strides_at, rank) if strides_at else contiguous(shape)
        dtype = _NAMED.get(code) or f"{_KINDS.get(code, 'unknown')}{bits}"
        if lanes != 1 or dtype not in dtypes.ITEMSIZES:
            dtype = dtypes.require(name, dtype if lanes == 1 else f"{dtype}x{lanes}")
        place = data + offset, shape, strides, dtype, device if on_gpu else HOST
        writable = not flags & (_READ_ONLY | _COPIED)
        return View(name, self, array, capsule, *place, writable, None, bool(flags & _COPIED))


def _read(capsule: Any) -> tuple[int, tuple[int, ...]]:
    """The flags, and the fields of the DLTensor."""
    pointer, flags = _capsule_pointer(capsule, kind := _capsule_name(capsule)), 0
    if kind == b"dltensor_versioned":
        (flags,), pointer = _integers(pointer + _FLAGS_OFFSET, 1), pointer + _VERSIONED_OFFSET
    return flags, _TENSOR.unpack_from(_MEMORY, pointer)


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}q", _MEMORY, address)


def _capsule(array: Any, options: dict[str, Any]) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)
