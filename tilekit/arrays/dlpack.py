"""The adapter for any DLPack producer. The capsule is never consumed, so it owns the memory."""

import ctypes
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


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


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
        if view.span and self._export(name, array, stream).address != view.address:
            view.is_copy, view.writable = True, False
        return view

    def before_use(self, view: View, stream: int) -> None:
        if not driver.is_capturing(stream):  # a graph cannot wait for work outside it
            self._export(view.name, view.array, stream or driver.LEGACY_STREAM)
        elif view.is_copy:
            raise view.stale_copy("A CUDA graph")

    def after_use(self, view: View, stream: int) -> None:
        """The producer's later work is taken to be on the default stream."""
        driver.order(stream, driver.LEGACY_STREAM)
        driver.keep_alive(view.device, stream, view.owner)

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
        kind = _capsule_name(capsule)
        pointer, flags = _capsule_pointer(capsule, kind), 0
        if kind == b"dltensor_versioned":
            flags = ctypes.c_uint64.from_address(pointer + _FLAGS_OFFSET).value
            pointer += _VERSIONED_OFFSET
        raw = _DLTensor.from_address(pointer)
        dtype = _NAMED.get(raw.code) or f"{_KINDS.get(raw.code, 'unknown')}{raw.bits}"
        shape = tuple(raw.shape[: raw.ndim])
        return View(
            name,
            self,
            array,
            capsule,
            raw.data + raw.byte_offset,
            shape,
            tuple(raw.strides[: raw.ndim]) if raw.strides else contiguous(shape),
            dtypes.require(name, dtype if raw.lanes == 1 else f"{dtype}x{raw.lanes}"),
            raw.device_id if on_gpu else HOST,
            writable=not flags & (_READ_ONLY | _COPIED),
            is_copy=bool(flags & _COPIED),
        )


def _capsule(array: Any, options: dict[str, Any]) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)
