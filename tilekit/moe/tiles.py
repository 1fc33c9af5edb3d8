"""The shipped tile shapes, by the rows of a block and by architecture."""

import math
from dataclasses import replace
from functools import partial

from .configs import (
    GROUP,
    SORTED,
    TALL_BLOCKS,
    TALL_ROWS,
    GatingConfig,
    GemmConfig,
    Tiles,
    power_of_two,
)

HOPPER_MULTIPROCESSORS = 132
_LONG_K = 2048
_LONG_ROW = 8192
_GATING_LOGITS = 512
ALIGNED = 8
"""16-bit elements in 16 bytes. Rows of another length cannot be copied asynchronously."""

_SMALL = partial(Tiles, warps=4, swap=True, group=32, chained=True)
"""For blocks that mostly wait for their weights."""
_LARGE = partial(Tiles, occupancy=1, warps=8, persistent=True, group=16)
HOPPER_GATHERED = {
    16: _SMALL(64, 128, 3),
    32: _SMALL(64, 128, 3),
    64: _SMALL(128, 64, 2, swap=False, group=16),
    128: _LARGE(256, 64, latency=6),
    160: _LARGE(256, 64, swap=True),
}
HOPPER_GATHERED_AND_SCATTERED = {128: _LARGE(256, 64, persistent=False)}
"""The layer's tile has no registers left for a scatter's addresses."""
HOPPER_SORTED = {
    16: _SMALL(64, 128, 3, persistent=True, chained=False),
    32: _SMALL(128, 64, 4),
    64: _SMALL(128, 64, 2),
    128: _LARGE(256, 64, group=8),
    160: _LARGE(128, 64, occupancy=2, warps=4, swap=True),
}
HOPPER_FP8_GATHERED = {16: _SMALL(64, GROUP, 3), 32: _SMALL(64, GROUP, 3)}
HOPPER_FP8_SORTED = {
    16: _SMALL(64, GROUP, 4, persistent=True),
    32: _SMALL(64, GROUP, 3, persistent=True, chained=False),
    64: _LARGE(128, GROUP, occupancy=2, warps=4, latency=6, serial=True),
    128: _LARGE(128, GROUP, latency=6, group=8, serial=True),
}
HOPPER_FP8_GATED = {64: _SMALL(128, GROUP, 2, swap=False, latency=6, group=16, serial=True)}
HOPPER_FP8_UNBLOCKED = {64: replace(HOPPER_FP8_GATED[64], serial=False)}
"""For a scale per channel or per expert, with which tileiras would not pipeline the other two."""
HOPPER_FEW_GATHERED = {
    16: _SMALL(64, 256, 1, latency=10, group=1),
    64: _SMALL(64, 64, 3, swap=False, group=16),
}
HOPPER_FEW_SORTED = HOPPER_FEW_GATHERED | {64: _SMALL(64, 128, 3)}
"""With one short block to a multiprocessor, only a deep pipeline keeps memory busy. With a few
taller ones, narrow tiles shorten the last wave, which skewed routing leaves nearly empty."""
HOPPER_TRANSPOSED_PAIRS = {160: _LARGE(128, 128, swap=True, persistent=False)}
"""Where transposed weights with each gate beside its up need other tiles."""
HOPPER_TRANSPOSED_HALVES = {
    16: _SMALL(128, 128, 2),
    32: _SMALL(128, 128, 2),
    64: HOPPER_GATHERED[64],
}
"""The same, with all gates before all ups. Under 128 columns, each half's reads are too short."""
HOPPER_WEIGHT_GRADIENT = Tiles(256, 64, 1, 8, persistent=True)
UNTUNED = {
    16: Tiles(64, 64, 2, group=8, chained=True),
    32: Tiles(64, 64, 2, group=8, chained=True),
    64: Tiles(128, 64, 2, group=8, chained=True),
    128: Tiles(128, 64, 1, 8, group=8),
}
"""Small enough for every architecture's shared memory and registers."""
UNTUNED_FP8 = {
    16: Tiles(64, GROUP, 2, group=8),
    32: Tiles(64, GROUP, 2, group=8),
    64: Tiles(64, GROUP, 2, group=8),
    128: Tiles(64, GROUP, 1, 8, group=8),
}
RAGGED = Tiles(64, 32, 2, group=8)
WIDENED = Tiles(64, 64, 1, group=8)
"""For FP8 weights that are converted to the input's dtype, which takes many registers."""


def height_of(config: GemmConfig) -> int:
    """The rows of an expert's matrix."""
    return config.n * (2 if config.activation and config.activation.gated else 1)


def is_ragged(config: GemmConfig) -> bool:
    is_paired = config.activation and config.activation.interleaved
    run = height_of(config) if is_paired else config.n
    return bool(config.k % ALIGNED or (config.transposed and run % ALIGNED))


def has_few_blocks(config: GemmConfig, blocks: int) -> bool:
    columns_each = blocks * height_of(config) / HOPPER_MULTIPROCESSORS
    if config.rows == 16:
        return config.k >= _LONG_K and columns_each <= 64
    return config.rows == 64 and columns_each <= 512


def shipped(
    architecture: str, config: GemmConfig, is_fp8: bool, is_few: bool, keeps_preactivations: bool
) -> Tiles:
    """`is_fp8` says that the input is FP8 too."""
    rows, activation = TALL_ROWS if config.share == TALL_BLOCKS else config.rows, config.activation
    is_sorted, exceptions = config.routes_per_row == SORTED, {}
    is_gated = activation and activation.gated
    scatters_whole_tiles = not config.sorted_out or (keeps_preactivations and not is_gated)
    if is_fp8 and config.scaling and not config.scaling.column_stride:
        exceptions = HOPPER_FP8_UNBLOCKED
    elif is_fp8 and is_gated:
        exceptions = HOPPER_FP8_GATED
    elif config.transposed and activation and activation.gated:
        exceptions = HOPPER_TRANSPOSED_PAIRS if activation.interleaved else HOPPER_TRANSPOSED_HALVES
    elif scatters_whole_tiles and not (is_fp8 or is_sorted):
        exceptions = HOPPER_GATHERED_AND_SCATTERED
    if is_ragged(config):
        tiles = RAGGED
    elif config.scaling and not is_fp8:
        tiles = WIDENED
    elif architecture != "sm_90":
        tiles = (UNTUNED_FP8 if is_fp8 else UNTUNED)[rows]
    elif rows in exceptions:
        tiles = exceptions[rows]
    elif is_fp8:
        tiles = (HOPPER_FP8_SORTED if is_sorted else HOPPER_FP8_GATHERED)[rows]
    elif is_few:
        tiles = (HOPPER_FEW_SORTED if is_sorted else HOPPER_FEW_GATHERED)[rows]
    else:
        tiles = (HOPPER_SORTED if is_sorted else HOPPER_GATHERED)[rows]
    return fitted(tiles, config)


def fitted(tiles: Tiles, config: GemmConfig) -> Tiles:
    """No larger than the matrix needs."""
    return replace(
        tiles,
        columns=min(tiles.columns, max(64, power_of_two(height_of(config)))),
        depth=min(tiles.depth, max(32, power_of_two(config.k))),
    )


def for_weight_gradient(architecture: str, rows: int, m: int, n: int) -> tuple[int, Tiles]:
    """A tile's rows, and the rest of it. Its depth divides `rows`, so it spans no two experts."""
    if m % ALIGNED or n % ALIGNED:
        height, tiles = 64, RAGGED
    else:
        height, tiles = 128, HOPPER_WEIGHT_GRADIENT if architecture == "sm_90" else UNTUNED[64]
    columns = min(tiles.columns, max(64, power_of_two(n)))
    tiles = replace(tiles, columns=columns, depth=math.gcd(tiles.depth, rows))
    return min(height, max(64, power_of_two(m))), tiles


def for_vectors(matrices: int, k: int, is_fp8: bool) -> tuple[int, int]:
    """The rows of each of a block's matrices, and the columns that it takes at a time."""
    lanes = power_of_two(matrices)
    if lanes > 2:
        return 2, max(GROUP, min(1024 // lanes, power_of_two(k)))
    rows = 4 if k > _LONG_ROW and not is_fp8 else 4 // lanes
    return rows, max(GROUP, min(1024, power_of_two(k)))


def for_gating(experts: int, top_k: int, scoring: str, renormalize: bool) -> GatingConfig:
    lanes = power_of_two(experts)
    tokens = max(1, _GATING_LOGITS // lanes)
    return GatingConfig(experts, top_k, scoring, renormalize, tokens, lanes, power_of_two(top_k))
