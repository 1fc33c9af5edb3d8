"""Conversions between element types, and reinterpretations of bits."""

import numpy as np

from ...ir import Op
from ...ir.elements import F32, F64, I1, I64, TF32, UNSIGNED, Array, Element, unsigned
from ..floats import narrow, widen
from .integer import read
from .table import Execute, expand, pure


@pure("assume", "int_to_ptr", "ptr_to_int", "ptr_to_ptr")
def _unchanged(op: Op) -> Execute:
    return lambda tile: tile


@pure("bitcast")
def _bitcast(op: Op) -> Execute:
    dtype = op.type.element.dtype
    return lambda tile: tile.view(dtype)


@pure("exti", "trunci")
def _resize(op: Op) -> Execute:
    dtype, signed = op.type.element.dtype, op.attributes.get("signed", True)
    if op.type.element is I1:
        return lambda tile: tile & 1 != 0
    return lambda tile: read(tile, signed).astype(dtype)


@pure("ftof")
def _float_to_float(op: Op) -> Execute:
    source, target = op.operands[0].type.element, op.type.element
    rounding = op.attributes["rounding"]
    return lambda tile: narrow(widen(tile, source), target, rounding)


@pure("itof")
def _integer_to_float(op: Op) -> Execute:
    target, signed = op.type.element, op.attributes["signed"]
    if op.operands[0].type.element is I64 and target not in (F32, F64):
        return lambda tile: narrow(_rounded_to_odd(read(tile, signed)), target)
    carrier = np.float32 if target is F32 else np.float64
    return lambda tile: narrow(read(tile, signed).astype(carrier), target)


def _rounded_to_odd(integers: Array) -> Array:
    """As float64. Where low bits cannot be kept, one sticky bit tells the next rounding of them."""
    low = integers & 0x7FF
    sticky = integers - low | (low != 0).astype(integers.dtype) << 11
    plain = integers.astype(np.float64)
    return np.where(np.abs(plain) < 2.0**53, plain, sticky.astype(np.float64))


@pure("ftoi")
def _float_to_integer(op: Op) -> Execute:
    source, target = op.operands[0].type.element, op.type.element
    if target is I1:  # the GPU tests the bits of an 8-bit float, so that its -0 is true
        return lambda tile: (tile if source.bits <= 8 else widen(tile, source)) != 0
    # The hardware converts to no fewer than 16 bits, and an 8-bit result is their low half.
    size = max(target.dtype.itemsize, 2)
    dtype = np.dtype(f"i{size}") if op.attributes["signed"] else UNSIGNED[size]
    limits = np.iinfo(dtype)
    for_nan = np.array(1 << 8 * size - 1 if source is F64 or size == 8 else 0).astype(dtype)

    def saturate(tile: Array) -> Array:
        values = widen(tile, source).astype(np.float64)
        result = values.astype(dtype)
        inside = (values > limits.min) & (values < limits.max)
        if not inside.all():
            result[values <= limits.min] = limits.min
            result[values >= limits.max] = limits.max
            result[np.isnan(values)] = for_nan
        return result.astype(target.dtype)

    return saturate


@pure("pack", "unpack")
def _repack(op: Op) -> Execute:
    source, target = op.operands[0].type, op.type.element

    def repack(tile: Array) -> Array:
        data: Array = np.ascontiguousarray(expand(tile, source.shape)).view(np.uint8)
        if source.element.bits == 4:
            data = data[:, 0::2] & 15 | data[:, 1::2] << 4
        if target.bits == 4:
            data = np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)
        return data.view(target.dtype)

    return repack


def from_bits(bits: Array, element: Element) -> Array:
    """Stored values from the unsigned integers that the bytecode writes for them."""
    if element is TF32:
        bits = bits << 13
    if element is I1:
        return bits != 0
    return unsigned(bits).astype(UNSIGNED[element.dtype.itemsize]).view(element.dtype)
