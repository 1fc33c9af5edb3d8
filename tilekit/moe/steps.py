"""The launches that several operations share, each with its tiles and its grid."""

from dataclasses import replace
from typing import NamedTuple

from ..core.backend import LARGEST_GRID, LARGEST_GRID_SIDE
from ..errors import ArgumentError
from ..kernel import TileKernel
from ..serving.operations import Spec
from . import tiles as shapes
from . import tuned
from .activation import Activation
from .configs import (
    EVERY_BLOCK,
    FP8,
    GROUP,
    PLAIN_BLOCKS,
    SORTED,
    TALL_BLOCKS,
    GemmConfig,
    Scaling,
    Tiles,
)
from .kernels import rows as row_kernels
from .kernels.gemm import grouped_gemm
from .kernels.quantizing import quantize_rows
from .plan import Gemm, Named, Plan, tall_grid

BLOCK_TABLES = Named("slots"), Named("owners")
_WITHOUT_FP8 = ("sm_80", "sm_86", "sm_87", "sm_88")
_SUM_TOKENS, _SUM_WIDTH = 4, 256
_QUANTIZED_ROWS, _QUANTIZED_GROUPS = 16, 2
_MOST_GATHERED_FP8_ROWS = 32
"""Taller tiles gain more from TMA than a sorted copy of the input costs."""


class Stack(NamedTuple):
    """Weights of shape [experts, n, k]. If `transposed`, they are stored as [experts, k, n]."""

    name: str
    spec: Spec
    transposed: bool
    scales: Spec | None
    is_reversed: bool = False

    def reversed(self) -> "Stack":
        """The same memory, as the weights that take a gradient back."""
        experts, n, k = self.spec.shape
        spec = self.spec._replace(shape=(experts, k, n))
        return Stack(self.name, spec, not self.transposed, self.scales, not self.is_reversed)

    @property
    def scaling(self) -> Scaling | None:
        if self.scales is None:
            return None
        scaling = Scaling.of(self.scales.shape, self.spec.shape[1 + self.is_reversed])
        return scaling.transposed() if self.is_reversed else scaling

    @property
    def takes_fp8_rows(self) -> bool:
        """FP8 tensor cores want aligned rows of weights. Gradients are never rounded to FP8."""
        k = self.spec.shape[2]
        is_fit = not (
            self.transposed or self.is_reversed or k % 16 or k > GROUP * LARGEST_GRID_SIDE
        )
        return self.scales is not None and is_fit

    def scales_in(self, plan: Plan) -> Named | None:
        if self.scales is None:
            return None
        require_fp8(plan, self.name)
        return plan.array(f"{self.name}.scales", self.scales)


def require_fp8(plan: Plan, name: str) -> None:
    if (architecture := plan.machine.architecture) in _WITHOUT_FP8:
        raise ArgumentError(
            f"Argument `{name}` needs FP8, which cuTile does not have on {architecture}. Use"
            " bfloat16 or float16 weights there, or a GPU of sm_89 or newer."
        )


def spread(
    plan: Plan, kernel: TileKernel, tiles: Tiles, count: int
) -> tuple[TileKernel, Tiles, int]:
    """The kernel with its hints, its tiles and its grid, for `count` tiles of output."""
    if tiles.persistent or count > LARGEST_GRID:
        tiles = replace(tiles, persistent=True)
        count = min(count, plan.machine.multiprocessors * tiles.occupancy)
    hinted = kernel.replace_hints(occupancy=tiles.occupancy, num_worker_warps=tiles.warps)
    return hinted, tiles, count


def count_tiles(config: GemmConfig, tiles: Tiles, blocks: int) -> int:
    return blocks * -(-shapes.height_of(config) // tiles.columns)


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
    (experts, height, k), (_, rows, blocks, has_queue) = stack.spec.shape, plan.sorting
    n = height // 2 if activation and activation.gated else height
    axes: tuple[int, ...] = (height,) if n == height else (2, n)
    if activation and activation.interleaved:
        axes = (height,) if stack.transposed else (n, 2)
    stored = (k, *axes) if stack.transposed else (*axes, k)
    weights = plan.array(stack.name, stack.spec, experts, *stored), stack.scales_in(plan)
    x_scales = None
    if stack.takes_fp8_rows:
        x, x_scales, routes_per_row = _quantized(plan, x, routes_per_row)
    layout = n, k, routes_per_row, sorted_out, activation, stack.transposed, stack.scaling, rows
    whole = GemmConfig(*layout, EVERY_BLOCK)
    configs, architecture = [whole], plan.machine.architecture
    if has_queue and architecture == "sm_90" and not stack.scales and not shapes.is_ragged(whole):
        configs = [replace(whole, share=share) for share in (PLAIN_BLOCKS, TALL_BLOCKS)]
    for config in configs:
        kind = config, x_scales is not None, shapes.has_few_blocks(config, blocks)
        key = tuned.key_of(*kind, preactivations is not None, plan.dtypes[out] == "float32")
        shipped = shapes.shipped(architecture, *kind, preactivations is not None)
        tiles = dict(plan.machine.tuned).get(key, shipped)
        most = min(blocks // 2, experts + 1) if config.share == TALL_BLOCKS else blocks
        kernel, tiles, grid = spread(plan, grouped_gemm, tiles, count_tiles(config, tiles, most))
        tables = *BLOCK_TABLES, None if config.share == EVERY_BLOCK else Named("queue")
        arrays = x, x_scales, *weights, out, *tables, scales, bias, preactivations
        early = tiles.chained or config.share != EVERY_BLOCK
        plan.launch(kernel, (grid,), *arrays, config, tiles, early=early)
        plan.gemms.append(Gemm(key, arrays, config, tiles, x_scales is not None, most))


def _quantized(plan: Plan, x: Named, routes_per_row: int) -> tuple[Named, Named, int]:
    """The rows in FP8, their scales, and their `routes_per_row`."""
    (height, k), sorting = plan.arrays[x].shape, plan.sorting
    is_sorted = routes_per_row == SORTED or sorting.rows > _MOST_GATHERED_FP8_ROWS
    height, groups = sorting.slots if is_sorted else height, -(-k // GROUP)
    values = plan.workspace(f"{x}_in_fp8", FP8, height, k)
    # A multiple of 16, or the token count would show in the key.
    scales = plan.workspace(f"{x}_scales", "float32", groups, -(-height // 16) * 16)
    together = _QUANTIZED_GROUPS if groups % _QUANTIZED_GROUPS == 0 else 1
    count = -(-height // _QUANTIZED_ROWS)
    grid = min(count, LARGEST_GRID), groups // together, -(-count // LARGEST_GRID)
    order = (*BLOCK_TABLES, k, routes_per_row, sorting.rows) if is_sorted else (None, None, k, 1, 1)
    plan.launch(quantize_rows, grid, x, values, scales, *order, _QUANTIZED_ROWS, together)
    return values, scales, SORTED if is_sorted else routes_per_row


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
    tables = Named("positions"), Named("owners"), plan.experts, plan.sorting.rows
    constants = is_sorted, width, routes_per_row, _SUM_TOKENS, _SUM_WIDTH
    plan.launch(row_kernels.sum_routes, grid, rows, scales, out, *tables, *constants)
