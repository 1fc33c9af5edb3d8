"""The MoE calls as values, and the launches that each plans."""

from dataclasses import dataclass, replace

from ..core.backend import LARGEST_GRID, LARGEST_GRID_SIDE
from ..serving.operations import Spec
from . import configs
from .configs import SORTED, GemmConfig
from .kernels import routing
from .kernels.gemm import grouped_gemm, sum_routes
from .plan import TABLES, Machine, MoeOperation, Named, Plan, Sorting

_SUM_TOKENS, _SUM_WIDTH = 4, 256


@dataclass(frozen=True)
class Route(MoeOperation):
    name = "moe.route"
    ids_dtype: str

    def _fill(self, plan: Plan, tokens: int, sorting: Sorting, machine: Machine) -> None:
        routes, experts = sorting.routes, self.experts
        arrays = plan.array("topk_ids", self.ids_dtype, tokens, self.top_k), *map(Named, TABLES)
        chunks = -(-routes // routing.CHUNK)
        if chunks <= 1:
            size = routing.SMALL_CHUNK if routes <= routing.SMALL_CHUNK else routing.CHUNK
            plan.launch(routing.route_one_chunk, (1,), *arrays, routes, experts, sorting.rows, size)
            return
        buckets = max(16, 1 << experts.bit_length())
        counts = plan.array("counts", "int32", chunks + 1, buckets)
        args = *arrays, counts, routes, experts, buckets
        plan.launch(routing.count_routes, (chunks,), *args)
        plan.launch(routing.scan_counts, (buckets // routing.SCAN_COLUMNS,), counts)
        plan.launch(routing.place_routes, (chunks,), *args, sorting.rows)


@dataclass(frozen=True)
class Matmul(MoeOperation):
    name = "moe.matmul"
    input: Spec
    expert_weights: Spec
    out: Spec
    by_token: bool
    weighted: bool

    def _fill(self, plan: Plan, tokens: int, sorting: Sorting, machine: Machine) -> None:
        _, n, k = self.expert_weights.shape
        routes_per_row = self.top_k if self.by_token else 1
        _gemm(
            plan,
            sorting,
            machine,
            x=plan.array("input", self.input, sorting.routes // routes_per_row, k),
            weights=plan.array("expert_weights", self.expert_weights),
            out=plan.array("out", self.out, sorting.routes, n),
            scales=plan.array("route_weights", "float32", tokens, self.top_k)
            if self.weighted
            else None,
            routes_per_row=routes_per_row,
        )


@dataclass(frozen=True)
class Layer(MoeOperation):
    """Its activations stay in slot order between the two GEMMs."""

    name = "moe.layer"
    input: Spec
    gate_up_weights: Spec
    down_weights: Spec
    out: Spec

    def _fill(self, plan: Plan, tokens: int, sorting: Sorting, machine: Machine) -> None:
        (experts, width, inner), hidden = self.down_weights.shape, self.gate_up_weights.shape[2]
        # Scattering small blocks saves writing their padding. Large ones store faster whole.
        slots, stays_sorted = sorting.table_sizes[0], sorting.rows > configs.SMALL_ROWS
        activated = plan.array("activated", self.input.dtype, slots, inner)
        rows = plan.array("rows", self.out.dtype, slots if stays_sorted else sorting.routes, width)
        _gemm(
            plan,
            sorting,
            machine,
            x=plan.array("input", self.input, tokens, hidden),
            weights=plan.array("gate_up_weights", self.gate_up_weights, experts, 2, inner, hidden),
            out=activated,
            routes_per_row=self.top_k,
            sorted_out=True,
        )
        _gemm(
            plan,
            sorting,
            machine,
            x=activated,
            weights=plan.array("down_weights", self.down_weights),
            out=rows,
            routes_per_row=SORTED,
            sorted_out=stays_sorted,
        )
        groups = -(-tokens // _SUM_TOKENS)
        sides = min(groups, LARGEST_GRID_SIDE), -(-groups // LARGEST_GRID_SIDE)
        arrays = (
            rows,
            Named("positions") if stays_sorted else None,
            plan.array("route_weights", "float32", tokens, self.top_k),
            plan.array("out", self.out, tokens, width),
        )
        constants = width, self.top_k, _SUM_TOKENS, _SUM_WIDTH
        plan.launch(sum_routes, (-(-width // _SUM_WIDTH), *sides), *arrays, *constants)


def _gemm(
    plan: Plan,
    sorting: Sorting,
    machine: Machine,
    *,
    x: Named,
    weights: Named,
    out: Named,
    routes_per_row: int,
    scales: Named | None = None,
    sorted_out: bool = False,
) -> None:
    """Weights of rank 4 hold a gate and an up half."""
    *stacked, n, k = plan.arrays[weights].shape
    gated, blocks, rows = len(stacked) == 2, sorting.blocks, sorting.rows
    height = n * 2 if gated else n
    tiles = configs.choose(machine.architecture, blocks, rows, height, k, routes_per_row == SORTED)
    grid = blocks * -(-height // tiles.columns)
    if tiles.persistent or grid > LARGEST_GRID:
        tiles = replace(tiles, persistent=True)
        grid = min(grid, machine.multiprocessors * tiles.occupancy)
    chained = rows <= configs.CHAINED_ROWS and not tiles.persistent
    config = GemmConfig(n, k, routes_per_row, sorted_out, gated, rows, tiles, chained)
    kernel = grouped_gemm.replace_hints(occupancy=tiles.occupancy, num_worker_warps=tiles.warps)
    tables = Named("slots"), Named("owners")
    plan.launch(kernel, (grid,), x, weights, out, *tables, scales, config, early=chained)
