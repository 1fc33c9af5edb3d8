"""How a 4-bit GEMM gets its scales: in bulk ahead of its steps, or streamed with them.

Either way they come by TMA, which puts them where a step can pick its own. TMA needs aligned rows,
so other scales are read as words by `scale_words.py`, or copied first.
"""

from typing import Any

import cuda.tile as ct

from ...arrays import ALIGNMENT
from ...arrays.dtypes import ITEMSIZES
from ...ops.plan import Named, Plan
from ..common.configs import GemmConfig, Tiles, power_of_two
from ..common.sorting import Sorting
from . import scale_words
from .four_bit_copies import launch_padding
from .loading import GemmTile

_MOST_PRELOADS = 8


def realigned(format: Any, plan: Plan, sorting: Sorting, tiles: Tiles, scales: Named) -> Named:
    """Scales with unaligned rows, as an array that the GEMM can load."""
    spec = plan.arrays[scales]
    words = scale_words.spec_for(spec, _step_bytes(format, tiles))
    if words and tiles.streams_scales and not format.copies_scales(sorting.rows):
        return plan.array(scales, words)
    experts, *rows, groups = spec.shape
    padded = groups + -groups % (ALIGNMENT // ITEMSIZES[spec.dtype])
    out = plan.workspace(
        f"padded {scales}", spec.dtype, min(sorting.blocks, experts), *rows, padded
    )
    launch_padding(plan, sorting.blocks, scales, out)
    return out


def steps_in_bulk(format: Any, config: GemmConfig, tiles: Tiles) -> int:
    steps = -(-(config.piece or format.k) // tiles.depth)
    most = (tiles.preloaded_kib << 10) // (tiles.columns * _step_bytes(format, tiles))
    return _steps_in_a_tile(format, tiles, min(steps, max(most, -(-steps // _MOST_PRELOADS))))


def streamed(format: Any, at: GemmTile, first: int, COUNT: int) -> tuple[ct.Tile, ...]:
    """For each of some steps, a tile that has its scales."""
    if at.tiled_scales.dtype == ct.uint32:
        return scale_words.load(format, at, first, COUNT)
    STEPS = ct.static_eval(_steps_in_a_tile(format, at.tiles, at.tiles.unroll))
    own = load_tile(format, at, first, STEPS)
    return tuple(own for _ in ct.static_iter(range(COUNT)))


def load_tile(format: Any, at: GemmTile, k: int, STEPS: int) -> ct.Tile:
    """That which has step `k`, where a tile has so many steps."""
    own = ct.where(at.tiled_scales.shape[0] < at.weights.shape[0], at.m, at.expert)
    own, n = ct.where(at.is_active, own, 0), ct.where(at.is_active, at.n, 0)
    return at.load_from(at.tiled_scales, own, n, k // STEPS, STEPS * at.tiles.depth // format.group)


def _step_bytes(format: Any, tiles: Tiles) -> int:
    return tiles.depth // format.group * ITEMSIZES[format.scales_dtype]


def _steps_in_a_tile(format: Any, tiles: Tiles, least: int) -> int:
    """Its rows must be long enough for TMA."""
    return power_of_two(max(least, ALIGNMENT // _step_bytes(format, tiles)))
