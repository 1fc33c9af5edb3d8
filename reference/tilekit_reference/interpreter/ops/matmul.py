"""Matrix products, through BLAS."""

import numpy as np

from ...ir import Op, Tile
from ...ir.elements import Array
from ..floats import narrow, widen
from .integer import read
from .repeats import Repeated
from .table import Execute, expand, pure


def _matrix(tile: Array | Repeated, type: Tile) -> Array:
    if isinstance(tile, Repeated):
        return _matrix(tile.tiles, type).take(tile.which, 0)
    values = widen(tile, type.element)
    return values if values.shape[1:] == type.shape else expand(values, type.shape).copy()


def _product(x: Array, y: Array) -> Array:
    if x.ndim == 3 and len(y) == 1 and x.flags.c_contiguous:  # one large GEMM beats many small
        return (x.reshape(-1, x.shape[2]) @ y[0]).reshape(*x.shape[:2], -1)
    return x @ y


def _all_pairs(x: Repeated, y: Repeated, x_type: Tile, y_type: Tile) -> Array:
    """One tall GEMM for each distinct right factor."""
    left, right = _matrix(x.tiles, x_type), _matrix(y.tiles, y_type)
    products = left.reshape(-1, left.shape[2]) @ right
    products = products.reshape(-1, left.shape[1], right.shape[2])
    wanted = y.which * len(left) + x.which
    return (
        products if np.array_equal(wanted, np.arange(len(products))) else products.take(wanted, 0)
    )


def _accumulate(op: Op, product: Array, acc: Array) -> Array:
    element = op.type.element
    in_place = product if len(acc) <= len(product) else None
    return narrow(np.add(product, widen(acc, element), out=in_place), element)


@pure("mmaf")
def _float_mma(op: Op) -> Execute:
    x_type, y_type = (operand.type for operand in op.operands[:2])

    def mma(x: Array | Repeated, y: Array | Repeated, acc: Array) -> Array:
        if (
            isinstance(x, Repeated)
            and isinstance(y, Repeated)
            and len(op.type.shape) == 2
            and len(x.tiles) * len(y.tiles) <= 1.5 * len(x.which)
        ):
            return _accumulate(op, _all_pairs(x, y, x_type, y_type), acc)
        return _accumulate(op, _product(_matrix(x, x_type), _matrix(y, y_type)), acc)

    return mma


@pure("mmaf_scaled")
def _scaled_mma(op: Op) -> Execute:
    x_type, y_type, _, x_scale_type, y_scale_type = (operand.type for operand in op.operands)
    span = x_type.shape[-1] // x_scale_type.shape[-1]

    def mma(x: Array, y: Array, acc: Array, x_scale: Array, y_scale: Array) -> Array:
        # In float64, since opposite extreme scales cancel on the GPU.
        x = _matrix(x, x_type) * _matrix(x_scale, x_scale_type).astype(float).repeat(span, -1)
        y = _matrix(y, y_type) * _matrix(y_scale, y_scale_type).astype(float).repeat(span, -2)
        return _accumulate(op, _product(x, y), acc)

    return mma


def integer_factors(op: Op, x: Array, y: Array) -> tuple[Array, Array]:
    """As float64, which holds every sum of 8-bit products exactly."""
    x = expand(read(x, op.attributes["x_signed"]), op.operands[0].type.shape)
    y = expand(read(y, op.attributes["y_signed"]), op.operands[1].type.shape)
    return x.astype(np.float64), y.astype(np.float64)


@pure("mmai")
def _integer_mma(op: Op) -> Execute:
    def mma(x: Array, y: Array, acc: Array) -> Array:
        total = _product(*integer_factors(op, x, y)) + acc
        return np.clip(total, -(2**31), 2**31 - 1).astype(np.int32)

    return mma
