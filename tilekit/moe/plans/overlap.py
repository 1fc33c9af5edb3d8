"""Keeps the GPU busy between and at the end of a layer's two GEMMs, where they have few tiles.

The rules were measured on Hopper, and no other architecture follows them.
"""

from ...ops.plan import HOPPER, HOPPER_MULTIPROCESSORS
from ..common.configs import AFTER_HALVES, FULL_ROWS, ONE_HALF, SORTED, power_of_two
from ..common.sorting import Sorting
from ..formats import Stack
from ..tiles.problem import LONG_K, SHORT_K
from . import gemm, widening
from .routed import RoutedPlan

_ONE_WAVE, _FEW_WAVES = 256 * HOPPER_MULTIPROCESSORS, 768 * HOPPER_MULTIPROCESSORS
"""Of a GEMM's columns, over all its blocks."""
_MOST_PIECES, _SHORTEST_PIECE = 4, 1024


def tier(sorting: Sorting, gate_up: Stack, down: Stack) -> tuple[bool, bool]:
    """Whether the first GEMM fills the GPU, and whether the second does so many times over."""
    blocks = sorting.blocks
    return blocks * gate_up.shape[1] > _ONE_WAVE, blocks * down.shape[1] > _FEW_WAVES


def pays(plan: RoutedPlan, gate_up: Stack, down: Stack) -> bool:
    """Halves slow a long 4-bit GEMM down, and full blocks would lose their tall tiles."""
    stacks, (fills, is_long) = (gate_up, down), tier(plan.sorting, gate_up, down)
    is_short_of_rows = plan.sorting.rows < FULL_ROWS
    if plan.machine.architecture != HOPPER or plan.sorting.blocks < 2 or not fills:
        return False
    if all(stack.format.bits > 4 for stack in stacks):
        return is_short_of_rows
    return not is_long and all(
        (is_short_of_rows or stack.shape[2] <= SHORT_K) and not widening.pays(plan, stack)
        for stack in stacks
    )


def piece_of_k(plan: RoutedPlan, gate_up: Stack, down: Stack) -> int:
    """How much of a sum a tile of the second GEMM has, or 0 for all."""
    (_, is_long), k = tier(plan.sorting, gate_up, down), down.shape[2]
    if plan.machine.architecture != HOPPER or is_long or k <= LONG_K:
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
