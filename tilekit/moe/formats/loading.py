"""Inside a kernel: which weights a block multiplies. A format's loaders take one of these."""

from dataclasses import dataclass, replace
from typing import Any

import cuda.tile as ct

from ..common.addressing import ZERO, indices
from ..common.configs import GemmConfig, Tiles, VectorConfig

Sums = Any
"""What a format carries from one step of a GEMM to the next. Mostly that is one float32 tile."""
Runs = tuple[ct.Tile, tuple[ct.Tile, ...]]
"""Weights as they are stored, and for each of the groups in a run, its scale as [lanes, runs]."""


@dataclass(frozen=True)
class GemmTile:
    """Block `m` of the slots, times tile `n` of the columns of its expert."""

    weights: ct.Array
    scales: tuple[ct.Array, ...]
    tiled_scales: Any
    x_scales: Any
    """What the format's `prepare_rows` gave."""
    x_dtype: ct.DType
    expert: int
    is_active: bool
    m: int
    n: int
    config: GemmConfig
    tiles: Tiles

    def by_row(self, values: ct.Tile) -> ct.Tile:
        return values[None, :] if self.tiles.swap else values[:, None]

    def by_column(self, values: ct.Tile) -> ct.Tile:
        return values[:, None] if self.tiles.swap else values[None, :]

    def mma(self, rows: ct.Tile, w: ct.Tile, acc: ct.Tile, is_fast: bool = False) -> ct.Tile:
        # Hopper's MMA wants 64 rows on its left, which few routes cannot give and weights can.
        left, right = (w, rows) if self.tiles.swap else (rows, w)
        return ct.mma(left, right.transpose(), acc, use_fast_acc=is_fast)

    def rows_of_expert(self, lane: Any) -> tuple[Any, Any]:
        """The row of the expert's matrix behind some columns, and whether it exists."""
        config, n, N = self.config, self.n, self.config.n
        width = self.tiles.columns // config.halves
        if config.is_paired or not config.is_gated:
            row = n * self.tiles.columns + lane
            exists = row < config.halves * N
        else:
            column, half = n * width + lane % width, lane // width
            row = column * 2 + half if config.is_interleaved else column + half * N
            exists = column < N
        return row, True if N % width == 0 and config.out_columns == N else exists

    def load_elements(self, k: int) -> ct.Tile:
        """Step `k` as [columns, depth], from an array that has an element for each weight."""
        return self.load_from(self.weights, self.expert, self.n, k, self.tiles.depth)

    def load_from(self, weights: ct.Array, expert: int, n: int, k: int, BK: int) -> ct.Tile:
        """From any array whose rows are laid out as the weights' are."""
        config, BN, LATENCY = self.config, self.tiles.columns, self.tiles.latency

        def load(index: tuple[int, ...], shape: tuple[int, ...], order: Any = "C") -> ct.Tile:
            return ct.load(weights, index, shape, order=order, padding_mode=ZERO, latency=LATENCY)

        if not config.transposed and config.is_gated:
            order = (0, 2, 1, 3) if config.is_interleaved else "C"
            w = load((expert, 0, n, k), (1, 2, BN // 2, BK), order).reshape((BN, BK))
        elif not config.transposed:
            w = load((expert, n, k), (1, BN, BK)).reshape((BN, BK))
        elif config.is_paired or not config.is_gated:
            w = load((expert, k, n), (1, BK, BN)).reshape((BK, BN)).transpose()
        else:  # by TMA, this tile would reach the MMA through registers
            row, exists = self.rows_of_expert(indices(0, BN))
            depth = indices(k * BK, BK)[:, None]
            own = weights.slice(0, expert, expert + 1).get_raw_memory()
            mask = exists if config.k % BK == 0 else exists & (depth < config.k)
            w = own.load_offset(
                depth * (2 * config.n) + row, mask=mask, latency=LATENCY
            ).transpose()
        return w


@dataclass(frozen=True)
class Part:
    """Some of a GemmTile's slots, from `top` on. A tile of cuTile's is a power of two high."""

    top: int
    routes: ct.Tile

    @property
    def height(self) -> int:
        return self.routes.shape[0]


@dataclass(frozen=True)
class VectorRows:
    """For each lane, one `row` of one `expert`, and the row of the input that it multiplies."""

    weights: ct.Array
    scales: tuple[ct.Array, ...]
    expert: Any
    row: ct.Tile
    x_row: Any
    live: ct.Tile
    config: VectorConfig

    def readable(self) -> "VectorRows":
        """Lanes that are not live get the stack's first row, so that loads need no mask."""
        expert, row = ct.where(self.live, self.expert, 0), ct.where(self.live, self.row, 0)
        return replace(self, expert=expert, row=row)

    def in_stack(self) -> ct.Tile:
        """How many rows of the stack come before each."""
        return self.expert.astype(ct.int64) * self.weights.shape[1] + self.row

    def load_elements(self, run: ct.Tile, COUNT: int, weights_each: int = 1) -> ct.Tile:
        """As [lanes, runs, COUNT]. An element of the array holds so many weights."""
        LENGTH = self.config.k // weights_each
        index = run[None, :, None] * COUNT + indices(0, COUNT)[None, None, :]
        offsets = self.in_stack()[:, None, None] * LENGTH + index
        return self.weights.get_raw_memory().load_offset(offsets, mask=index < LENGTH)


def from_e8m0(stored: ct.Tile) -> ct.Tile:
    """A byte is a float32's exponent. 0 is the subnormal 2^-127, and 255 is NaN."""
    exponent = stored.astype(ct.int32)
    mantissa = ct.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
    return ct.bitcast(exponent << 23 | mantissa, ct.float32)
