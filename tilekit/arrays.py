"""One description for every kind of array: NumPy, torch, the CUDA array interface, DLPack."""

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import dlpack, dtypes
from .errors import ArgumentError
from .gpu import driver

HOST = -1
NOWHERE = -2
"""The device of an ArraySpec."""


@dataclass(frozen=True)
class ArraySpec:
    """An array without storage. Strides count elements; `alignment` counts bytes."""

    shape: tuple[int, ...]
    dtype: Any
    _: KW_ONLY
    strides: tuple[int, ...] | None = None
    alignment: int = 16

    def __post_init__(self) -> None:
        shape = _sizes("shape", self.shape)
        strides = contiguous(shape) if self.strides is None else _sizes("strides", self.strides)
        dtype = dtypes.numpy_dtype(_dtype_name("dtype", self.dtype))
        if len(strides) != len(shape):
            raise ArgumentError(f"`strides` {strides} must have one entry per axis of {shape}.")
        if not isinstance(self.alignment, int) or self.alignment < 1:
            raise ArgumentError(f"`alignment` is {self.alignment!r}. Pass a positive byte count.")
        for field, value in (("shape", shape), ("strides", strides), ("dtype", dtype)):
            object.__setattr__(self, field, value)


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes,)))
    except TypeError:
        result = (-1,)
    if any(size < 0 for size in result):
        raise ArgumentError(f"`{name}` is {sizes!r}. Pass non-negative integers.")
    return result


@dataclass(slots=True, eq=False)
class View:
    """Strides count elements. `owner` keeps the memory alive."""

    name: str
    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int
    writable: bool = True
    stream: int | None = None
    """The stream that the array itself says has work pending on it."""

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZES[self.dtype]

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return (last + 1) * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous(self.shape), strict=True)
        return all(extent == 1 or stride == due for extent, stride, due in axes)

    def on_host(self) -> np.ndarray:
        """A NumPy array over the same host memory."""
        if type(self.owner) is np.ndarray:
            return self.owner
        dtype = dtypes.numpy_dtype(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"<u{dtype.itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * dtype.itemsize for stride in self.strides),
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(dtype)


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= max(extent, 1)
    return tuple(reversed(strides))


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def place_name(device: int) -> str:
    return "the host" if device == HOST else f"cuda:{device}"


def describe(name: str, array: Any) -> View | None:
    """None if the object is no array."""
    if isinstance(array, np.ndarray):
        view = _from_numpy(name, array)
    elif is_tensor(array):
        view = _from_torch(name, array)
    elif isinstance(array, View):
        view = replace(array, name=name)
    elif isinstance(array, ArraySpec):
        dtype = _dtype_name(name, array.dtype)
        address = math.lcm(array.alignment, array.dtype.itemsize)
        view = View(name, array, address, array.shape, array.strides or (), dtype, NOWHERE)
    elif interface := getattr(array, "__cuda_array_interface__", None):
        view = _from_cuda_interface(name, array, interface)
    elif hasattr(array, "__dlpack__"):
        view = _from_dlpack(name, array)
    else:
        return None
    if 0 in view.shape:  # libraries disagree about what an empty array's address and strides are
        view.address, view.strides = 0, contiguous(view.shape)
    if view.strides and min(view.strides) < 0:
        pairs = list(zip(view.shape, view.strides, strict=True))
        if any(stride < 0 and extent > 1 for extent, stride in pairs):
            raise _needs_copy(name, f"has negative strides {view.strides}")
        view.strides = tuple(abs(stride) for _, stride in pairs)
    if view.address % view.itemsize:
        raise _needs_copy(name, f"is not aligned to its {view.itemsize}-byte elements")
    return view


def reshaped(view: View, shape: tuple[int, ...]) -> Any:
    """A contiguous array under another shape, as a kernel argument."""
    if type(view.owner) is np.ndarray or is_tensor(view.owner):
        return view.owner.reshape(shape)
    return replace(view, shape=shape, strides=contiguous(shape))


def require(name: str, array: Any) -> View:
    if (view := describe(name, array)) is None:
        raise ArgumentError(
            f"Argument `{name}` is a {type(array).__name__}, not an array. Pass a NumPy, torch,"
            " CuPy or Numba array, such as np.asarray(...)."
        )
    return view


def _needs_copy(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"Argument `{name}` {cause}, which cuTile does not support. Pass a contiguous copy, such"
        f" as np.ascontiguousarray({name}) or {name}.copy()."
    )


def _dtype_name(name: str, dtype: Any) -> str:
    if found := dtypes.name_of(dtype):
        return found
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        cure = f"It is big-endian: pass {name}.astype({name}.dtype.newbyteorder('='))"
    elif "float4" in str(dtype):
        cure = "Pass 4-bit floats packed as uint8, and read them with ct.unpack_from_bytes"
    else:
        cure = f"Convert it with astype to one of: {', '.join(dtypes.ITEMSIZES)}"
    raise ArgumentError(f"Argument `{name}` has dtype {dtype}, which cuTile does not take. {cure}.")


def _element_strides(name: str, byte_strides: Sequence[int], dtype: str) -> tuple[int, ...]:
    itemsize = dtypes.ITEMSIZES[dtype]
    strides = tuple([stride // itemsize for stride in byte_strides])
    if sum(strides) * itemsize != sum(byte_strides):
        raise _needs_copy(name, f"has byte strides {byte_strides} that split its elements")
    return strides


def _from_numpy(name: str, array: np.ndarray) -> View:
    dtype = _dtype_name(name, array.dtype)
    address, read_only = array.__array_interface__["data"]
    strides = _element_strides(name, array.strides, dtype)
    return View(name, array, address, array.shape, strides, dtype, HOST, not read_only)


def _from_torch(name: str, tensor: Any) -> View:
    dtype, torch = _dtype_name(name, tensor.dtype), sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_neg() or not (tensor.is_cpu or tensor.is_cuda):
        raise ArgumentError(
            f"Argument `{name}` is a {tensor.layout} tensor on {tensor.device} without plain"
            " storage. Pass a dense CPU or CUDA tensor."
        )
    device = HOST if tensor.is_cpu else tensor.get_device()
    return View(
        name, tensor, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, device
    )


def _from_cuda_interface(name: str, array: Any, interface: dict[str, Any]) -> View:
    if interface.get("mask") is not None:
        raise ArgumentError(f"Argument `{name}` is a masked array. Pass its data alone.")
    # The type string cannot tell the 8-bit floats apart.
    dtype = dtypes.name_of(getattr(array, "dtype", None))
    if dtype is None:
        typestr = interface["typestr"]
        dtype = "bfloat16" if typestr[1:] == "V2" else _dtype_name(name, np.dtype(typestr))
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    byte_strides = interface.get("strides")
    strides = _element_strides(name, byte_strides, dtype) if byte_strides else contiguous(shape)
    device = driver.device_of(address) if address else driver.current_device()
    stream = interface.get("stream")
    return View(name, array, address or 0, shape, strides, dtype, device, not read_only, stream)


def _from_dlpack(name: str, array: Any) -> View:
    tensor = dlpack.read(name, array)
    return View(
        name,
        (array, tensor.capsule),
        tensor.address,
        tensor.shape,
        tensor.strides or contiguous(tensor.shape),
        _dtype_name(name, tensor.dtype),
        HOST if tensor.device is None else tensor.device,
        tensor.writable,
        None if tensor.device is None else dlpack.LEGACY_STREAM,
    )


def overlapping(views: Sequence[View]) -> list[list[View]]:
    """The views that have storage, in groups whose address ranges chain together."""
    groups: list[list[View]] = []
    end = 0
    for view in sorted(views, key=operator.attrgetter("address")):
        if view.device == NOWHERE or not (span := view.span):
            continue
        if groups and view.address < end:
            groups[-1].append(view)
        else:
            groups.append([view])
        end = max(end, view.address + span)
    return groups
