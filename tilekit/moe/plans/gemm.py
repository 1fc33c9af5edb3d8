"""The launches that the matmul and the layer share, each with its tiles and its grid."""

from dataclasses import replace
from typing import Any

from ...core.backend import LARGEST_GRID
from ...kernel import TileKernel
from ...ops.plan import Named, Plan, tall_grid
from ..activation import Activation
from ..common.configs import (
    CONTIGUOUS,
    EVERY_BLOCK,
    FULL_ROWS,
    PLAIN_BLOCKS,
    TALL_BLOCKS,
    GemmConfig,
    Tiles,
)
from ..common.sorting import BLOCK_TABLES
from ..formats import Format, Stack
from ..kernels import rows as row_kernels
from ..kernels.gemm import grouped_gemm
from ..tiles import shipped, stored
from ..tiles.problem import Problem
from . import widening
from .routed import Gemm, RoutedPlan

_SUM_TOKENS, _SUM_WIDTH = 4, 256


def spread(
    plan: Plan, kernel: TileKernel, tiles: Tiles, count: int
) -> tuple[TileKernel, Tiles, int]:
    """The kernel with its hints, its tiles and its grid, for `count` tiles of output."""
    if tiles.persistent or count > LARGEST_GRID:
        tiles = replace(tiles, persistent=True)
        count = min(count, plan.machine.multiprocessors * tiles.occupancy)
    hinted = kernel.replace_hints(occupancy=tiles.occupancy, num_worker_warps=tiles.warps)
    return hinted, tiles, count


def count_tiles(problem: Problem, tiles: Tiles, blocks: int) -> int:
    return blocks * -(-problem.height // tiles.columns)


def takes_planes(plan: RoutedPlan, stack: Stack) -> bool:
    return stack.format.takes_planes and not widening.pays(plan, stack)


def grouped(
    plan: RoutedPlan,
    *,
    x: Named,
    stack: Stack,
    out: Named,
    routes_per_row: int,
    sorted_out: bool = False,
    bias: Named | None = None,
    scales: Named | None = None,
    activation: Activation | None = None,
    preactivations: Named | None = None,
    out_in_planes: bool = False,
) -> None:
    (_, rows, blocks, has_queue), architecture = plan.sorting, plan.machine.architecture
    edges = Named("edges") if routes_per_row == CONTIGUOUS and rows == FULL_ROWS else None
    for own, window in widening.windows(plan, stack, plan.arrays[x].dtype):
        format, (n, as_stored) = own.format, _columns_and_axes(own, activation)
        values, own_scales = format.arrays(plan, own, *as_stored)
        own_x, x_scales, per_row = format.prepare_rows(plan, plan.sorting, x, routes_per_row)
        weights = values, *format.prepare_scales(plan, plan.sorting, own_scales, *as_stored)
        k = plan.arrays[own_x].shape[1]  # which may be padded now
        layout = n, k, per_row, sorted_out, activation, own.transposed, rows
        facts = format, blocks, preactivations is not None, plan.arrays[out].dtype
        tall = Problem.of(GemmConfig(*layout, TALL_BLOCKS, out_in_planes), *facts)
        has_tall_blocks = has_queue and not window and shipped.for_gemm(architecture, tall)
        for share in (PLAIN_BLOCKS, TALL_BLOCKS) if has_tall_blocks else (EVERY_BLOCK,):
            tables = *BLOCK_TABLES, None if share == EVERY_BLOCK else Named("queue"), window, edges
            arrays = own_x, x_scales, *weights, out, *tables, scales, bias, preactivations
            config = GemmConfig(*layout, share, out_in_planes)
            _launch(plan, tall._replace(share=share), arrays, format, config)


def _columns_and_axes(stack: Stack, activation: Activation | None) -> tuple[int, tuple[int, ...]]:
    """The columns of the output, and the shape in which the kernel sees the weights."""
    experts, height, k = stack.shape
    n = height // 2 if activation and activation.gated else height
    axes: tuple[int, ...] = (height,) if n == height else (2, n)
    if activation and activation.interleaved:
        axes = (height,) if stack.transposed else (n, 2)
    return n, (experts, k, *axes) if stack.transposed else (experts, *axes, k)


def _launch(
    plan: RoutedPlan, problem: Problem, arrays: tuple[Any, ...], format: Format, config: GemmConfig
) -> None:
    tuned = stored.for_gemm(plan.machine, problem, format)
    tiles = tuned or shipped.for_gemm(plan.machine.architecture, problem)
    assert tiles, problem
    blocks = plan.sorting.blocks
    most = min(blocks // 2, plan.experts + 1) if problem.share == TALL_BLOCKS else blocks
    kernel, tiles, grid = spread(plan, grouped_gemm, tiles, count_tiles(problem, tiles, most))
    early = tiles.chained or problem.share != EVERY_BLOCK
    plan.launch(kernel, (grid,), *arrays, format, config, tiles, early=early)
    plan.gemms.append(Gemm(problem, arrays, format, config, tiles, most))


def sum_routes(
    plan: RoutedPlan,
    *,
    rows: Named,
    is_sorted: bool,
    scales: Named | None,
    out: Named,
    routes_per_row: int,
) -> None:
    height, width = plan.arrays[out].shape
    grid = tall_grid(-(-width // _SUM_WIDTH), height, _SUM_TOKENS)
    tables = Named("positions"), Named("owners"), plan.experts, plan.sorting.rows
    constants = is_sorted, width, routes_per_row, _SUM_TOKENS, _SUM_WIDTH
    plan.launch(row_kernels.sum_routes, grid, rows, scales, out, *tables, *constants)
