"""A GEMM's tiles of weights, and their FP8 scales, however they are stored.

A tile's columns are its gates and then its ups, unless they lie in pairs in memory.
"""

from typing import Any

import cuda.tile as ct

from ..configs import GROUP, GemmConfig, Scaling, Tiles
from .addressing import ZERO, indices


def is_gated(config: GemmConfig) -> bool:
    return config.activation is not None and config.activation.gated


def is_interleaved(config: GemmConfig) -> bool:
    return config.activation is not None and config.activation.interleaved


def is_paired(config: GemmConfig) -> bool:
    return is_interleaved(config) and config.transposed


def rows_of_expert(lane: Any, n: int, config: GemmConfig, tiles: Tiles) -> tuple[Any, Any]:
    """The row of an expert's matrix behind some columns of tile `n`, and whether it exists."""
    N, HALVES = config.n, 2 if is_gated(config) else 1
    width = tiles.columns // HALVES
    if is_paired(config) or HALVES == 1:
        row = n * tiles.columns + lane
        exists = row < HALVES * N
    else:
        column, half = n * width + lane % width, lane // width
        row, exists = column * 2 + half if is_interleaved(config) else column + half * N, column < N
    return row, True if N % width == 0 else exists


def load_weights(
    weights: ct.Array, expert: int, n: int, k: int, config: GemmConfig, tiles: Tiles
) -> ct.Tile:
    """As [columns, depth]."""
    BN, BK, LATENCY = tiles.columns, tiles.depth, tiles.latency

    def load(index: tuple[int, ...], shape: tuple[int, ...], order: Any = "C") -> ct.Tile:
        return ct.load(weights, index, shape, order=order, padding_mode=ZERO, latency=LATENCY)

    if not config.transposed and is_gated(config):
        order = (0, 2, 1, 3) if is_interleaved(config) else "C"
        w = load((expert, 0, n, k), (1, 2, BN // 2, BK), order).reshape((BN, BK))
    elif not config.transposed:
        w = load((expert, n, k), (1, BN, BK)).reshape((BN, BK))
    elif is_paired(config) or not is_gated(config):
        w = load((expert, k, n), (1, BK, BN)).reshape((BK, BN)).transpose()
    else:  # by TMA, this tile would reach the MMA through registers
        row, exists = rows_of_expert(indices(0, BN), n, config, tiles)
        depth = indices(k * BK, BK)[:, None]
        own = weights.slice(0, expert, expert + 1).get_raw_memory()
        mask = exists if config.k % BK == 0 else exists & (depth < config.k)
        w = own.load_offset(depth * (2 * config.n) + row, mask=mask, latency=LATENCY).transpose()
    return w


def _past_split(index: Any, split: int) -> Any:
    """As if the first half were padded to whole blocks."""
    return index if split == 0 else index + ct.where(index >= split, -split % GROUP, 0)


def _from_e8m0(stored: ct.Tile) -> ct.Tile:
    """A byte is a float32's exponent. 0 is the subnormal 2^-127, and 255 is NaN."""
    exponent = stored.astype(ct.int32)
    mantissa = ct.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
    return ct.bitcast(exponent << 23 | mantissa, ct.float32)


def load_scales(
    scales: ct.Array, scaling: Scaling, expert: Any, row: Any, column: Any, mask: Any
) -> ct.Tile:
    """`column` counts scales along a row, and `row` counts weights."""
    offset = expert * scaling.per_expert
    if scaling.row_stride != 0:
        offset = offset + _past_split(row, scaling.row_split) // scaling.rows * scaling.row_stride
    if scaling.column_stride != 0:
        offset = offset + column * scaling.column_stride
    mask = None if ct.static_eval(mask is True) else mask
    stored = scales.get_raw_memory().load_offset(offset, mask=mask)
    return _from_e8m0(stored) if scales.dtype == ct.uint8 else stored.astype(ct.float32)


def scales_of_step(
    scales: ct.Array, expert: int, n: int, k: int, config: GemmConfig, tiles: Tiles
) -> ct.Tile:
    """For each column of the tile, where one scale covers the depth of step `k`."""
    scaling, BN = config.scaling, tiles.columns
    lane, column = indices(0, BN), k * tiles.depth // scaling.columns

    def of(lanes: Any) -> ct.Tile:
        row, exists = rows_of_expert(lanes, n, config, tiles)
        return load_scales(scales, scaling, expert, row, column, exists)

    is_split = is_gated(config) and not is_interleaved(config)
    span = BN if is_interleaved(config) and not config.transposed else BN // 2
    is_aligned = is_split if scaling.row_split != 0 else not (is_split and config.n % span != 0)
    if span <= scaling.rows and is_aligned:
        # Two scalars, even if they are equal: tileiras then fetches them a step ahead.
        result = ct.where(lane < BN // 2, of(0), of(BN // 2))
    else:
        result = of(lane)
    return result


def widened(
    w: ct.Tile, scales: ct.Array, expert: int, n: int, k: int, config: GemmConfig, tiles: Tiles
) -> ct.Tile:
    """In float32, with those scales that vary along the depth."""
    scaling, result = config.scaling, w.astype(ct.float32)
    if scaling.column_split != 0:
        row, column = (
            indices(n * tiles.columns, tiles.columns),
            indices(k * tiles.depth, tiles.depth),
        )
        block = _past_split(column, scaling.column_split)[None, :] // GROUP
        mask = (row < config.n)[:, None] & (column < config.k)[None, :]
        result = result * load_scales(scales, scaling, expert, row[:, None], block, mask)
    elif scaling.columns > 1:
        result = result * scales_of_step(scales, expert, n, k, config, tiles)[:, None]
    elif scaling.column_stride != 0:
        column = indices(k * tiles.depth, tiles.depth)
        result = (
            result * load_scales(scales, scaling, expert, 0, column, column < config.k)[None, :]
        )
    return result
