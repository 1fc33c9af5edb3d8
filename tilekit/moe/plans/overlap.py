"""Keeps the GPU busy between and at the end of a layer's two GEMMs, where they have few tiles.

The rules were measured on Hopper, and no other architecture follows them.
"""

from typing import NamedTuple

from ...ops.plan import HOPPER, HOPPER_MULTIPROCESSORS
from ..common.configs import AFTER_HALVES, FULL_ROWS, ONE_HALF, SORTED, power_of_two
from ..common.sorting import Sorting
from ..formats import Stack
from ..tiles.problem import LONG_K, SHORT_K, TINY_K
from . import gemm, widening
from .routed import RoutedPlan

_ONE_WAVE, _FEW_WAVES, _MANY_WAVES = (each * HOPPER_MULTIPROCESSORS for each in (256, 512, 1280))
"""Of a GEMM's columns, over all its blocks."""
_MOST_PIECES, _SHORTEST_PIECE = 4, 1024
_VERY_LONG_K = 8192
"""Pieces are scattered. Past this, they pay even in blocks that are faster to store whole."""
_MOST_ROWS_OF_SMALL_TILES = 32


class Tier(NamedTuple):
    first_fills_the_gpu: bool
    second_has_few_tiles: bool
    second_has_many_tiles: bool

    @classmethod
    def of(cls, sorting: Sorting, gate_up: Stack, down: Stack) -> "Tier":
        first, second = (sorting.blocks * stack.shape[1] for stack in (gate_up, down))
        return cls(first > _ONE_WAVE, second <= _FEW_WAVES, second > _MANY_WAVES)


def pays(plan: RoutedPlan, gate_up: Stack, down: Stack) -> bool:
    """Full blocks would lose their tall tiles, and seldom gain anything."""
    sorting, stacks = plan.sorting, (gate_up, down)
    tier = Tier.of(sorting, *stacks)
    if plan.machine.architecture != HOPPER or sorting.blocks < 2 or not tier.first_fills_the_gpu:
        return False
    if all(stack.format.bits > 4 for stack in stacks):
        return sorting.rows < FULL_ROWS
    if sorting.rows < FULL_ROWS:
        # A long copy of scales between the halves holds the second one up.
        is_held_up = down.shape[2] > SHORT_K and down.format.copies_scales(sorting.rows)
        # With many tiles of these, the strips cost more than the overlap saves.
        is_large = sorting.rows > _MOST_ROWS_OF_SMALL_TILES and down.shape[2] > TINY_K
        return not (is_held_up or (is_large and tier.second_has_many_tiles))
    return tier.second_has_few_tiles and all(
        stack.shape[2] <= SHORT_K and not widening.pays(plan, stack) for stack in stacks
    )


def piece_of_k(plan: RoutedPlan, gate_up: Stack, down: Stack) -> int:
    """How much of a sum a tile of the second GEMM has, or 0 for all."""
    tier, k = Tier.of(plan.sorting, gate_up, down), down.shape[2]
    has_few_tiles = tier.second_has_few_tiles and plan.sorting.rows < FULL_ROWS
    is_long = k > (LONG_K if plan.sorting.rows <= down.format.most_scattered_rows else _VERY_LONG_K)
    if plan.machine.architecture != HOPPER or not has_few_tiles or not is_long:
        return 0
    return max(_SHORTEST_PIECE, power_of_two(-(-k // _MOST_PIECES)))


def launch(plan: RoutedPlan, first: gemm.Product, second: gemm.Product) -> None:
    """In the order that `common/halves.py` gives."""
    (ahead,) = gemm.prepare(plan, first, ONE_HALF)
    gemm.launch(plan, ahead, 0)
    (behind,) = gemm.prepare(plan, second, AFTER_HALVES, half=0)
    out = first.out
    if behind.arrays[0] != out:
        # The sanitizer knows only which arrays a running kernel reads, and not which rows.
        spec = plan.arrays[out]
        out = plan.workspace(f"second half of {out}", spec.dtype, *spec.shape)
    arrays = tuple(out if own == first.out else own for own in ahead.arrays)
    gemm.launch(plan, ahead._replace(arrays=arrays), 1)
    second.stack.format.prepare_rows(plan, plan.sorting, out, SORTED, 1)
    gemm.launch(plan, behind)
