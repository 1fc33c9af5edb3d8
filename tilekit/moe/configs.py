"""Tile shapes, by rows per expert and by architecture."""

import math
from dataclasses import dataclass, replace

from .activation import Activation

SORTED = 0
"""As `routes_per_row`: the input has a row for each slot."""


@dataclass(frozen=True)
class Tiles:
    columns: int
    depth: int
    occupancy: int
    warps: int | None = None
    swap: bool = False
    persistent: bool = False
    latency: int | None = None
    group: int = 1


@dataclass(frozen=True)
class GemmConfig:
    """Every constant of one grouped GEMM."""

    n: int
    k: int
    routes_per_row: int
    sorted_out: bool
    activation: Activation | None
    """If it is gated, an expert has 2 * n rows."""
    transposed: bool
    """An expert is stored with k as its first axis."""
    rows: int
    tiles: Tiles
    chained: bool


@dataclass(frozen=True)
class WeightGradientConfig:
    """An expert's gradient is stored as [m, n]. A tile has `rows` of them."""

    m: int
    n: int
    rows: int
    tiles: Tiles


@dataclass(frozen=True)
class RouteGradientConfig:
    """A block goes through `slots` rows of length `n`, `width` columns at a time."""

    n: int
    out_features: int
    routes_per_row: int
    activation: Activation | None
    slots: int
    width: int


@dataclass(frozen=True)
class GatingConfig:
    """A block has `tokens` rows. Lanes are the experts and the choices, up to a power of two."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    tokens: int
    expert_lanes: int
    choice_lanes: int


HOPPER_MULTIPROCESSORS = 132
_LONG_K = 2048
_GATING_LOGITS = 512
_WIDEST_ALIGNMENT = 8
"""Elements in 16 bytes. Rows of another length cannot be copied asynchronously."""

_ROWS_BY_ROUTES_PER_EXPERT = ((8, 16), (20, 32), (48, 64), (104, 128), (148, 160), (2**31, 128))
"""Near 128 routes, half of the experts would spill into a second block of 128, and few of 160."""
BLOCK_ROWS_RANGE = 16, 160
SMALL_ROWS = 32
"""Up to here a block is mostly padding."""
CHAINED_ROWS = 64
"""Up to here a launch's latency matters. Chaining slows a persistent kernel down."""

# By the rows of a block. A kernel may be persistent only if it neither gathers nor scatters:
# with either inside two loops, tileiras spills registers and drops the asynchronous MMA.
HOPPER_GATHERED = {
    16: Tiles(64, 128, 3, 4, swap=True),
    32: Tiles(64, 128, 2, 4, swap=True),
    64: Tiles(128, 64, 2, 4, group=8),
    128: Tiles(256, 64, 1, 8, group=16),
    160: Tiles(128, 64, 2, 4, swap=True, group=16),
}
HOPPER_SORTED = {
    16: Tiles(64, 128, 4, 4, swap=True),
    32: Tiles(128, 64, 4, 4, swap=True),
    64: Tiles(256, 64, 1, 8, persistent=True, latency=10),
    128: Tiles(256, 64, 1, 8, persistent=True),
    160: Tiles(128, 128, 1, 8, swap=True, persistent=True, group=16),
}
HOPPER_FEW_BLOCKS = Tiles(64, 256, 1, 4, swap=True, latency=10)
"""With at most one block to a multiprocessor, only a deep pipeline keeps memory busy."""
HOPPER_TRANSPOSED_PAIRS = {160: Tiles(128, 128, 1, 8, swap=True, group=16)}
"""Where transposed weights with each gate beside its up need other tiles."""
HOPPER_TRANSPOSED_HALVES = {
    16: Tiles(128, 128, 2, 4, swap=True),
    32: Tiles(128, 128, 2, 4, swap=True),
    160: Tiles(256, 64, 1, 8, swap=True, group=16),
}
"""The same, with all gates before all ups. Under 128 columns, each half's reads are too short."""
HOPPER_WEIGHT_GRADIENT = Tiles(256, 64, 1, 8, persistent=True)
UNTUNED = {
    16: Tiles(64, 64, 2, group=8),
    32: Tiles(64, 64, 2, group=8),
    64: Tiles(128, 64, 2, group=8),
    128: Tiles(128, 64, 1, 8, group=8),
    160: Tiles(128, 64, 1, 8, group=8),
}
"""Small enough for every architecture's shared memory and registers."""
RAGGED = Tiles(64, 32, 2, group=8)


def tier(routes: int, experts: int) -> int:
    """It never falls as `routes` grows."""
    return sum(1 for most, _ in _ROWS_BY_ROUTES_PER_EXPERT if routes > most * experts)


def block_rows(routes: int, experts: int) -> int:
    return _ROWS_BY_ROUTES_PER_EXPERT[tier(routes, experts)][1]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def choose(
    architecture: str,
    blocks: int,
    rows: int,
    n: int,
    k: int,
    *,
    is_sorted: bool,
    run: int,
    exceptions: dict[int, Tiles],
) -> Tiles:
    """`n` counts all the weight rows of an expert, and `run` those elements that lie together."""
    if k % _WIDEST_ALIGNMENT or run % _WIDEST_ALIGNMENT:
        return RAGGED
    if architecture != "sm_90":
        tiles = UNTUNED[rows]
    elif rows in exceptions:
        tiles = exceptions[rows]
    elif rows == 16 and k >= _LONG_K and blocks * n <= 64 * HOPPER_MULTIPROCESSORS:
        tiles = HOPPER_FEW_BLOCKS
    elif is_sorted and not (rows == 160 and k >= _LONG_K):
        tiles = HOPPER_SORTED[rows]
    else:
        tiles = HOPPER_GATHERED[rows]
    return replace(
        tiles,
        columns=min(tiles.columns, max(64, power_of_two(n))),
        depth=min(tiles.depth, max(32, power_of_two(k))),
    )


def choose_for_weight_gradient(architecture: str, rows: int, m: int, n: int) -> tuple[int, Tiles]:
    """A tile's rows, and the rest of it. Its depth divides `rows`, so it spans no two experts."""
    if m % _WIDEST_ALIGNMENT or n % _WIDEST_ALIGNMENT:
        height, tiles = 64, RAGGED
    else:
        height, tiles = 128, HOPPER_WEIGHT_GRADIENT if architecture == "sm_90" else UNTUNED[64]
    columns = min(tiles.columns, max(64, power_of_two(n)))
    tiles = replace(tiles, columns=columns, depth=math.gcd(tiles.depth, rows))
    return min(height, max(64, power_of_two(m))), tiles


def for_gating(experts: int, top_k: int, scoring: str, renormalize: bool) -> GatingConfig:
    lanes = power_of_two(experts)
    tokens = max(1, _GATING_LOGITS // lanes)
    return GatingConfig(experts, top_k, scoring, renormalize, tokens, lanes, power_of_two(top_k))
