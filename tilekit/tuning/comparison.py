"""Whether two configurations wrote the same, up to rounding. It runs where the arrays are."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import cuda.tile as ct
import numpy as np

from ..arrays import HOST, Stream, View, require
from ..backends.cuda import memory, staging
from ..compiler import tileiras
from ..core import modes
from ..core.specialization import Specialization
from ..kernel import kernel_of, tile_kernel
from .tolerance import FILL_WIDTH, FILLS, OTHER_CONFIG, OUTLIER, Tolerance, allowed_gap

BLOCKS, _ROWS, _NEIGHBOURS = 512, 16, 128
_OCTAVES, _HALVINGS = 2048.0, 15
"""A search for a median spans so many powers of two each way, and ends within a fifth of one."""


def _load(array: ct.Array, positions: ct.Tile) -> ct.Tile:
    """The elements in C order, and zeros past the last."""
    index: tuple[ct.Tile, ...] = ()
    for axis in ct.static_iter(range(array.ndim - 1, 0, -1)):
        index, positions = (positions % array.shape[axis], *index), positions // array.shape[axis]
    return ct.gather(array, (positions, *index))


def _count(mask: ct.Tile) -> ct.Tile:
    return ct.sum(mask.astype(ct.int32), axis=1, keepdims=True)


def _finite(values: ct.Tile) -> ct.Tile:
    return ct.where(abs(values) < math.inf, abs(values), 0)


def _typical(x: ct.Tile, y: ct.Tile) -> ct.Tile:
    """The mean magnitude in each row of `x`, with fills and outliers brought down to the rest."""
    either = max(_finite(x), _finite(y))
    rest = either > 0
    for _ in ct.static_iter(range(FILLS)):
        largest = ct.max(ct.where(rest, either, 0), axis=1, keepdims=True)
        lower = rest & (either < largest * (1 - FILL_WIDTH))
        rest = ct.where(_count(lower) > 0, lower, rest)
    octaves, step = ct.log2(either).astype(ct.float32), _OCTAVES
    median = ct.full((_ROWS, 1), -_OCTAVES, ct.float32)
    for _ in range(_HALVINGS):
        is_below = 2 * _count(rest & (octaves >= median + step)) >= _count(rest)
        median, step = ct.where(is_below, median + step, median), step / 2
    # What two configurations round differently was computed, so it is no outlier.
    ceiling = ct.where(rest & (x != y), math.inf, OUTLIER * ct.exp2(median.astype(x.dtype)))
    shares = min(_finite(x), ceiling) / ct.maximum(_count(_finite(x) > 0), 1).astype(x.dtype)
    return ct.sum(shares, axis=1, keepdims=True)


@tile_kernel(do_not_specialize=("ours", "theirs", "counts", "tiles"))
def count_differences(
    ours: ct.IndexedWithInt64,
    theirs: ct.IndexedWithInt64,
    counts: ct.Array,
    tiles: int,
    BOUNDS: ct.Constant[tuple[float, float, float]],
    IS_FLOAT: ct.Constant[bool],
) -> None:
    wide = ct.float32 if IS_FLOAT and ours.dtype != ct.float64 else ct.float64
    lanes = ct.arange(_ROWS * _NEIGHBOURS, dtype=ct.int64).reshape((_ROWS, _NEIGHBOURS))
    count = ct.zeros((_ROWS, 1), ct.int32)
    for tile in range(ct.bid(0), tiles, ct.num_blocks(0)):
        positions = ct.astype(tile, ct.int64) * (_ROWS * _NEIGHBOURS) + lanes
        a, b = _load(ours, positions), _load(theirs, positions)
        x, y = a.astype(wide), b.astype(wide)
        if IS_FLOAT:
            differs, gap = (x != y) & ((x == x) | (y == y)), abs(x - y)
        else:  # a float would round the integers before their difference
            differs = a != b
            gap = ct.wrapping_sub(max(a, b).astype(ct.uint64), min(a, b).astype(ct.uint64))
            gap = gap.astype(wide)
        differs = differs & ~((gap <= allowed_gap(BOUNDS, abs(x), 0.0)) & (gap < math.inf))
        if BOUNDS[2] > 0 and ct.sum(_count(differs)) > 0:
            allowed = allowed_gap(BOUNDS, abs(x), _typical(x, y))
            differs = differs & ~((gap <= allowed) & (gap < math.inf))
        count += _count(differs)
    ct.store(counts, (ct.bid(0),), ct.sum(count))


def _in_memory_order(view: View) -> View:
    """The same elements, with as few axes as their layout allows."""
    shape, strides = list[int](), list[int]()
    for stride, extent in sorted(zip(view.strides, view.shape, strict=True), reverse=True):
        if stride and extent > 1:
            outer = 1
            if strides and strides[-1] == stride * extent:
                outer, _ = shape.pop(), strides.pop()
            shape.append(outer * extent)
            strides.append(stride)
    layout: dict[str, Any] = {"shape": tuple(shape or [1]), "strides": tuple(strides or [1])}
    return replace(view, **layout, owner=(view.owner,))


def call(
    ours: View, theirs: View, counts: Any, tolerance: Tolerance
) -> tuple[int, tuple[Any, ...]]:
    """The grid and the arguments that compare two arrays of one shape."""
    if ours.strides == theirs.strides:
        ours, theirs = _in_memory_order(ours), _in_memory_order(theirs)
    if ours.dtype == "bool_":
        ours, theirs = (replace(v, dtype="uint8", owner=(v.owner,)) for v in (ours, theirs))
    tiles = -(-math.prod(ours.shape) // (_ROWS * _NEIGHBOURS))
    bounds = tuple(tolerance.bounds(ours.dtype, OTHER_CONFIG))
    return min(tiles, BLOCKS), (ours, theirs, counts, tiles, bounds, "float" in ours.dtype)


def differences(
    ours: View, theirs: View, tolerance: Tolerance, stream: Stream | None = None
) -> int:
    """The number of elements that differ. With no compiler, the interpreter counts them."""
    counts = require("counts", np.zeros(BLOCKS, np.int32))
    if not ours.span:
        return 0
    if ours.device >= 0 and tileiras.is_installed():
        blocks, args = call(ours, theirs, own := memory.copy_of(counts, ours.device), tolerance)
        with modes.dry_run(None), modes.changed(is_unwatched=True, backend="cuda"):
            launcher = count_differences[(blocks,), stream]
            launcher.warmup(*args)  # which `frozen` allows
            launcher(*args)
        return int(staging.download([own], stream)[own].on_host().sum())
    a, b = (v if v.device == HOST else staging.download([v], stream)[v] for v in (ours, theirs))
    if a.on_host().tobytes() != b.on_host().tobytes():
        _interpret(*call(a, b, counts, tolerance))
    return int(counts.on_host().sum())


def _interpret(blocks: int, args: tuple[Any, ...]) -> None:
    from ..backends import reference

    launch = kernel_of(count_differences).describe(blocks, None, args)
    run = reference.Run(launch.arguments.key.kernel, launch.grid, quiet=True)
    reference.interpret(_program(launch.specialization), run, launch.arguments, [])


@cache
def _program(specialization: Specialization) -> Any:
    """It is no compile of the user's, so it is not counted."""
    from ..backends.reference import ReferenceBackend

    return ReferenceBackend(None).compile(specialization)
