"""Whether two configurations wrote the same, up to rounding. It runs where the arrays are."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import cuda.tile as ct

from ..arrays import View
from ..kernel import tile_kernel

BLOCKS, _ROWS, _NEIGHBOURS = 512, 16, 128
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_FP8_TOLERANCE = 0.25


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    ignored: tuple[str, ...] = ()

    def covers(self, view: View) -> bool:
        return view.name.partition("[")[0].partition(".")[0] not in self.ignored


@tile_kernel(do_not_specialize=("ours", "theirs", "counts", "tiles"))
def count_differences(
    ours: ct.IndexedWithInt64,
    theirs: ct.IndexedWithInt64,
    counts: ct.Array,
    tiles: int,
    rtol: float,
    atol: float,
    by_neighbours: float,
    IS_FLOAT: ct.Constant[bool],
) -> None:
    """An element's rounding error scales with its terms, for which its neighbours stand."""
    wide = ct.float64 if ours.dtype == ct.float64 else ct.float32
    shape, size = (_ROWS, _NEIGHBOURS), (_ROWS * _NEIGHBOURS,)
    count = ct.zeros(shape, ct.int32)
    for tile in range(ct.bid(0), tiles, ct.num_blocks(0)):
        a = ct.load(ours, (tile,), size, padding_mode=ct.PaddingMode.ZERO).reshape(shape)
        b = ct.load(theirs, (tile,), size, padding_mode=ct.PaddingMode.ZERO).reshape(shape)
        x, y = a.astype(wide), b.astype(wide)
        counted = (abs(x) < math.inf) & (x != 0)
        total = ct.sum(ct.where(counted, abs(x), 0) / _NEIGHBOURS, axis=1, keepdims=True)
        share = ct.sum(counted.astype(wide), axis=1, keepdims=True) / _NEIGHBOURS
        allowed = rtol * abs(x) + atol + by_neighbours * total / ct.maximum(share, 1e-6)
        gap = abs(x - y)
        if IS_FLOAT:
            same = (x == y) | ((x != x) & (y != y)) | ((gap <= allowed) & (gap < math.inf))
        else:
            same = (a == b) | (gap < allowed)
        count += ct.where(same, 0, 1)
    ct.store(counts, (ct.bid(0),), ct.sum(count))


def call(
    ours: View, theirs: View, counts: Any, tolerance: Tolerance
) -> tuple[int, tuple[Any, ...]]:
    """The grid and the arguments that compare two arrays of one layout, gaps and all."""
    length, dtype = ours.span // ours.itemsize, "uint8" if ours.dtype == "bool_" else ours.dtype
    flat = [
        replace(v, shape=(length,), strides=(1,), dtype=dtype, owner=(v.owner,))
        for v in (ours, theirs)
    ]
    is_float, tiles = "float" in dtype, -(-length // (_ROWS * _NEIGHBOURS))
    default = _TOLERANCES.get(dtype, _FP8_TOLERANCE) if is_float else 0.0
    rtol = default if tolerance.rtol is None else tolerance.rtol
    bounds = (rtol, 0.0, rtol) if tolerance.atol is None else (rtol, tolerance.atol, 0.0)
    return min(tiles, BLOCKS), (*flat, counts, tiles, *map(float, bounds), is_float)
