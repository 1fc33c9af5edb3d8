"""Element types, and how NumPy holds each of them.

Integers are signless in Tile IR and held signed. Floats narrower than 32 bits are held as their
bits, which NumPy moves faster than it moves float16 or an extension type.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    specials: Literal["ieee", "nan", "none"] = "ieee"
    signed: bool = True

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    bits: int
    dtype: np.dtype[Any]
    format: FloatFormat | None = None
    pointee: "Element | None" = None

    def __str__(self) -> str:
        return self.name


I1 = Element("i1", 1, np.dtype(np.bool_))
I4 = Element("i4", 4, np.dtype(np.int8))
I8 = Element("i8", 8, np.dtype(np.int8))
I16 = Element("i16", 16, np.dtype(np.int16))
I32 = Element("i32", 32, np.dtype(np.int32))
I64 = Element("i64", 64, np.dtype(np.int64))
F16 = Element("f16", 16, np.dtype(np.uint16), FloatFormat(5, 10))
BF16 = Element("bf16", 16, np.dtype(np.uint16), FloatFormat(8, 7))
TF32 = Element("tf32", 32, np.dtype(np.float32), FloatFormat(8, 10))
F32 = Element("f32", 32, np.dtype(np.float32), FloatFormat(8, 23))
F64 = Element("f64", 64, np.dtype(np.float64), FloatFormat(11, 52))
E4M3 = Element("f8E4M3FN", 8, np.dtype(np.uint8), FloatFormat(4, 3, "nan"))
E5M2 = Element("f8E5M2", 8, np.dtype(np.uint8), FloatFormat(5, 2))
E8M0 = Element("f8E8M0FNU", 8, np.dtype(np.uint8), FloatFormat(8, 0, "nan", signed=False))
E5M3 = Element("f8E5M3FNU", 8, np.dtype(np.uint8), FloatFormat(5, 3, "nan", signed=False))
E2M1 = Element("f4E2M1FN", 4, np.dtype(np.uint8), FloatFormat(2, 1, "none"))

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_POINTERS: dict[Element, Element] = {}


def pointer_to(pointee: Element) -> Element:
    return _POINTERS.setdefault(pointee, Element(f"ptr<{pointee}>", 64, I64.dtype, None, pointee))


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(UNSIGNED[values.itemsize])
