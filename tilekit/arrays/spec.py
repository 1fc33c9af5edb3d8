"""ArraySpec: an array without storage."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..errors import ArgumentError
from . import dtypes
from .view import NOWHERE, Library, Stream, View, contiguous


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
        dtype = dtypes.numpy_dtype(dtypes.require("dtype", self.dtype))
        if len(strides) != len(shape):
            raise ArgumentError(f"`strides` {strides} must have one entry per axis of {shape}.")
        if not isinstance(self.alignment, int) or self.alignment < 1:
            raise ArgumentError(f"`alignment` is {self.alignment!r}. Pass a positive byte count.")
        for field, value in (("shape", shape), ("strides", strides), ("dtype", dtype)):
            object.__setattr__(self, field, value)

    # What launch wrappers read from arrays, under NumPy's names and under torch's.

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d ArraySpec has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else (self.strides or ())[axis]

    def is_contiguous(self) -> bool:
        return Specs().describe("self", self).is_contiguous

    ndim, itemsize = property(dim), property(element_size)

    @property
    def size(self) -> "_Size":
        return _Size(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.itemsize


class _Size(int):
    """The element count, as in NumPy. Called, it gives extents, as in torch."""

    shape: tuple[int, ...]

    def __new__(cls, shape: tuple[int, ...]) -> "_Size":
        size = super().__new__(cls, math.prod(shape))
        size.shape = shape
        return size

    def __call__(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes,)))
    except TypeError:
        result = (-1,)
    if any(size < 0 for size in result):
        raise ArgumentError(f"`{name}` is {sizes!r}. Pass non-negative integers.")
    return result


class Specs(Library):
    def owns(self, array: Any) -> bool:
        return isinstance(array, ArraySpec)

    def describe(self, name: str, array: Any) -> View:
        dtype, address = (
            dtypes.require(name, array.dtype),
            math.lcm(array.alignment, array.dtype.itemsize),
        )
        return View(name, self, array, None, address, array.shape, array.strides, dtype, NOWHERE)

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        return ArraySpec(shape, dtype)
