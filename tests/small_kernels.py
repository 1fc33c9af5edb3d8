"""Small kernels that several test files use."""

import dataclasses
import enum
from pathlib import Path
from typing import Annotated

import cuda.tile as ct
import numpy as np

from tilekit import tile_kernel

STORED = Path(__file__).with_name("stored")
Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


def add_body(a, b, out, TILE: Int = 16):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (TILE,)) + ct.load(b, (i,), (TILE,)))


def new_add(**options):
    """A kernel with nothing compiled yet."""
    return tile_kernel(add_body, **options)


def vectors(length=32, dtype=np.float32):
    a = np.arange(length).astype(dtype)
    return a, a * 2, np.zeros_like(a)


@tile_kernel
def copy2d(x, out, ROWS: Int = 4, COLUMNS: Int = 4):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, ct.load(x, index, (ROWS, COLUMNS)))


@tile_kernel
def sum_list(arrays, out):
    total = ct.zeros((16,), out.dtype)
    for position in range(len(arrays)):
        total += ct.load(arrays[position], (ct.bid(0),), (16,), padding_mode=ZERO)
    ct.store(out, (ct.bid(0),), total)


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@dataclasses.dataclass(frozen=True)
class Affine:
    source: object
    scale: float
    shift: int


@tile_kernel
def everything(
    affine,
    pair,
    out: ct.IndexedWithInt64,
    big: ct.ScalarInt64,
    flag,
    rows: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(-1,))],
    SHAPE: ct.Constant[tuple[int]],
    SIGN: ct.Constant,
    DTYPE: ct.Constant,
    absent=None,
):
    x = ct.load(affine.source, (0,), SHAPE) * affine.scale + affine.shift
    x += ct.load(pair[0], (0,), SHAPE) * pair[1][0] + (big >> 32).astype(ct.float32)
    x += ct.sum(ct.load(rows, (0, 0), (1, rows.shape[-1])))
    if flag and absent is None and SIGN == Sign.MINUS:
        x = -x
    ct.store(out, (0,), x.astype(DTYPE))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
