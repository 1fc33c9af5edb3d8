"""The launches that the matmul and the layer share, each with its tiles and its grid."""

from dataclasses import replace
from typing import NamedTuple

from ...core.backend import LARGEST_GRID
from ...kernel import TileKernel
from ...ops.plan import Named, Plan, tall_grid
from ..activation import Activation
from ..common import halves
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
from ..kernels.scheduling import takes_strips
from ..tiles import shipped, stored
from ..tiles.problem import Problem
from . import widening
from .routed import Gemm, RoutedPlan

_SUM_TOKENS, _SUM_WIDTH = 4, 256
_WAVES_OF_STRIPS = 4
"""Strips start at different times, and one wave of them would seldom fill the GPU."""
_FEW_BLOCKS = 48
"""With no more blocks of slots, and no halves, one wave does."""


class Product(NamedTuple):
    """Rows times a stack of weights. GemmConfig and the kernel explain the fields."""

    x: Named
    stack: Stack
    out: Named
    routes_per_row: int
    sorted_out: bool = False
    bias: Named | None = None
    scales: Named | None = None
    activation: Activation | None = None
    preactivations: Named | None = None
    out_in_planes: bool = False
    piece: int = 0
    x_scales: Named | None = None
    """With them, the GEMM before this one has rounded `x` already."""
    out_scales: Named | None = None


def spread(
    plan: Plan, kernel: TileKernel, tiles: Tiles, count: int
) -> tuple[TileKernel, Tiles, int]:
    """The kernel with its hints, its tiles and its grid, for `count` tiles of output."""
    if tiles.persistent or count > LARGEST_GRID:
        tiles = replace(tiles, persistent=True)
        count = min(count, plan.machine.multiprocessors * tiles.occupancy)
    hinted = kernel.replace_hints(occupancy=tiles.occupancy, num_worker_warps=tiles.warps)
    return hinted, tiles, count


def spread_gemm(plan: Plan, gemm: Gemm, blocks: int) -> tuple[TileKernel, Tiles, int]:
    """As `spread`, for a launch that multiplies at most so many blocks of slots."""
    tiles, span = gemm.tiles, gemm.tiles.columns
    if gemm.config.rounds_out_from:
        span = gemm.format.rounded_columns * gemm.config.halves
        tiles = replace(tiles, columns=min(tiles.columns, span))
    count = blocks * -(-gemm.problem.height // span) * gemm.config.pieces
    kernel, tiles, grid = spread(plan, grouped_gemm, tiles, count)
    if takes_strips(gemm.config, tiles):
        is_one_wave = gemm.config.share == EVERY_BLOCK and blocks <= _FEW_BLOCKS
        grid = max(blocks, grid if is_one_wave else min(count, _WAVES_OF_STRIPS * grid))
    return kernel, tiles, grid


def takes_planes(plan: RoutedPlan, stack: Stack) -> bool:
    return stack.format.takes_planes and not widening.pays(plan, stack)


def grouped(plan: RoutedPlan, product: Product) -> None:
    for stack, window in widening.windows(plan, product.stack, plan.arrays[product.x].dtype):
        for gemm in prepare(plan, product._replace(stack=stack), window=window):
            launch(plan, gemm)


def prepare(
    plan: RoutedPlan,
    product: Product,
    share: str = EVERY_BLOCK,
    window: Named | None = None,
    half: int | None = None,
) -> list[Gemm]:
    """Launches what the format needs first, for one `half` of the rows if one is named."""
    (_, rows, blocks, has_queue), stack, format = plan.sorting, product.stack, product.stack.format
    n, as_stored = _columns_and_axes(stack, product.activation)
    values, scales = format.arrays(plan, stack, *as_stored)
    x, x_scales, per_row = product.x, product.x_scales, product.routes_per_row
    if not x_scales:
        x, x_scales, per_row = format.prepare_rows(plan, plan.sorting, x, per_row, half)
    k = plan.arrays[x].shape[1]  # which may be padded now
    layout = n, k, per_row, product.sorted_out, product.activation, stack.transposed, rows
    rounds_out_from = plan.arrays[product.x].dtype if product.out_scales else ""
    contiguous_out = product.routes_per_row == CONTIGUOUS and rows == FULL_ROWS
    of_out = product.out_in_planes, product.piece, rounds_out_from, contiguous_out
    config = GemmConfig(*layout, share, *of_out)
    facts = format, blocks, product.preactivations is not None, plan.arrays[product.out].dtype
    tall = Problem.of(replace(config, share=TALL_BLOCKS), *facts)
    may_queue = has_queue and not window and share == EVERY_BLOCK
    queue = (
        Named("queue") if may_queue and shipped.for_gemm(plan.machine.architecture, tall) else None
    )
    tables = *BLOCK_TABLES, queue, window
    epilogue = product.scales, product.bias, product.preactivations
    shares = (PLAIN_BLOCKS, TALL_BLOCKS) if queue else (share,)
    problems = [Problem.of(replace(config, share=own), *facts) for own in shares]
    chosen = [_tiles_for(plan, problem, format) for problem in problems]
    weights = values, *format.prepare_scales(plan, plan.sorting, chosen[0], scales, *as_stored)
    arrays = x, x_scales, *weights, product.out, product.out_scales, *tables, *epilogue
    found = []
    for own, problem, tiles in zip(shares, problems, chosen, strict=True):
        most = min(blocks // 2, plan.experts + 1) if own == TALL_BLOCKS else blocks
        found.append(Gemm(problem, arrays, format, replace(config, share=own), tiles, most))
    plan.gemms += found
    return found


def _tiles_for(plan: RoutedPlan, problem: Problem, format: Format) -> Tiles:
    tuned = stored.for_gemm(plan.machine, problem, format)
    tiles = tuned or shipped.for_gemm(plan.machine.architecture, problem)
    assert tiles, problem
    return tiles


def _columns_and_axes(stack: Stack, activation: Activation | None) -> tuple[int, tuple[int, ...]]:
    """The columns of the output, and the shape in which the kernel sees the weights."""
    experts, height, k = stack.shape
    n = height // 2 if activation and activation.gated else height
    axes: tuple[int, ...] = (height,) if n == height else (2, n)
    if activation and activation.interleaved:
        axes = (height,) if stack.transposed else (n, 2)
    return n, (experts, k, *axes) if stack.transposed else (experts, *axes, k)


def launch(plan: RoutedPlan, gemm: Gemm, half: int | None = None) -> None:
    blocks = gemm.blocks if half is None else halves.most_blocks(gemm.blocks, half)
    kernel, tiles, grid = spread_gemm(plan, gemm, blocks)
    early = tiles.chained or gemm.config.share != EVERY_BLOCK
    plan.launch(kernel, (grid,), *gemm.arrays, half, gemm.format, gemm.config, tiles, early=early)


def sum_routes(
    plan: RoutedPlan,
    *,
    rows: Named,
    is_sorted: bool,
    scales: Named | None,
    out: Named,
    routes_per_row: int,
    pieces: int = 1,
) -> None:
    height, width = plan.arrays[out].shape
    grid = tall_grid(-(-width // _SUM_WIDTH), height, _SUM_TOKENS)
    tables = Named("positions"), Named("owners"), plan.experts, plan.sorting.rows
    constants = is_sorted, width, routes_per_row, pieces, _SUM_TOKENS, _SUM_WIDTH
    plan.launch(row_kernels.sum_routes, grid, rows, scales, out, *tables, *constants)
