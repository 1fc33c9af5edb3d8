"""The launches that several operations share, each with its tiles and its grid."""

from dataclasses import replace
from typing import NamedTuple

from ..core.backend import LARGEST_GRID
from ..kernel import TileKernel
from ..serving.operations import Spec
from . import configs
from .activation import Activation
from .configs import SORTED, GemmConfig, Tiles
from .kernels import rows as row_kernels
from .kernels.gemm import grouped_gemm
from .plan import Named, Plan, tall_grid

BLOCK_TABLES = Named("slots"), Named("owners")
_SUM_TOKENS, _SUM_WIDTH = 4, 256


class Stack(NamedTuple):
    """Weights of shape [experts, n, k]. If `transposed`, they are stored as [experts, k, n]."""

    name: str
    spec: Spec
    transposed: bool

    def reversed(self) -> "Stack":
        """The same memory, as the weights that take a gradient back."""
        experts, n, k = self.spec.shape
        return Stack(self.name, self.spec._replace(shape=(experts, k, n)), not self.transposed)


def spread(
    plan: Plan, kernel: TileKernel, tiles: Tiles, count: int
) -> tuple[TileKernel, Tiles, int]:
    """The kernel with its hints, its tiles and its grid, for `count` tiles of output."""
    if tiles.persistent or count > LARGEST_GRID:
        tiles = replace(tiles, persistent=True)
        count = min(count, plan.machine.multiprocessors * tiles.occupancy)
    hinted = kernel.replace_hints(occupancy=tiles.occupancy, num_worker_warps=tiles.warps)
    return hinted, tiles, count


def gemm(
    plan: Plan,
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
) -> None:
    (experts, height, k), (_, rows, blocks) = stack.spec.shape, plan.sorting
    n = height // 2 if activation and activation.gated else height
    axes: tuple[int, ...] = (height,) if n == height else (2, n)
    if activation and activation.interleaved:
        axes = (height,) if stack.transposed else (n, 2)
    stored = (k, *axes) if stack.transposed else (*axes, k)
    weights = plan.array(stack.name, stack.spec, experts, *stored)
    exceptions = {}
    if stack.transposed and n != height:
        is_paired = len(axes) == 1
        exceptions = (
            configs.HOPPER_TRANSPOSED_PAIRS if is_paired else configs.HOPPER_TRANSPOSED_HALVES
        )
    tiles = configs.choose(
        plan.machine.architecture,
        blocks,
        rows,
        height,
        k,
        is_sorted=routes_per_row == SORTED,
        run=stored[-1],
        exceptions=exceptions,
    )
    kernel, tiles, grid = spread(plan, grouped_gemm, tiles, blocks * -(-height // tiles.columns))
    chained = rows <= configs.CHAINED_ROWS and not tiles.persistent
    config = GemmConfig(
        n, k, routes_per_row, sorted_out, activation, stack.transposed, rows, tiles, chained
    )
    arrays = x, weights, out, *BLOCK_TABLES, scales, bias, preactivations
    plan.launch(kernel, (grid,), *arrays, config, early=chained)


def sum_routes(
    plan: Plan,
    *,
    rows: Named,
    is_sorted: bool,
    scales: Named | None,
    out: Named,
    routes_per_row: int,
) -> None:
    height, width = plan.arrays[out].shape
    grid = tall_grid(-(-width // _SUM_WIDTH), height, _SUM_TOKENS)
    arrays = rows, Named("positions") if is_sorted else None, scales, out
    constants = width, routes_per_row, _SUM_TOKENS, _SUM_WIDTH
    plan.launch(row_kernels.sum_routes, grid, *arrays, *constants)
