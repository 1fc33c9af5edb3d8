"""The routed grouped matmul."""

from enum import Enum
from functools import cache
from typing import Any

from ..arrays.torch_tensors import is_traced
from ..core.keys import CacheKey
from ..errors import ArgumentError
from ..kernel import LARGEST_GRID, TileKernel
from . import checks, tiles
from .gemm_kernels import SORTED, grouped_gemm
from .routing import MoeRouting, require
from .work import Work


class MoeInputMode(Enum):
    TOKEN_ROWS = "token_rows"
    """The input has a row for each token."""
    ROUTED_ROWS = "routed_rows"
    """The input has a row for each route, as the output of an earlier matmul does."""


def routed_grouped_matmul(
    input: Any,
    expert_weights: Any,
    routing: MoeRouting,
    input_mode: MoeInputMode,
    route_weights: Any = None,
    *,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """Row `r` of the result is route `r`'s input row times its expert's transposed weights.

    `input` is bf16 `[rows, in_features]`, `expert_weights` is bf16 `[experts, out_features,
    in_features]`, and `route_weights` is float32 `[tokens, top_k]`. All are contiguous. The result
    is bf16 `[tokens * top_k, out_features]`, in `out` or in a new array of `input`'s kind.
    """
    if is_traced(input):
        from . import traced

        by_token = input_mode is MoeInputMode.TOKEN_ROWS
        result = traced.matmul(
            input,
            expert_weights,
            route_weights,
            *traced.fields(routing),
            by_token,
            allow_large_weights,
        )
        return result if out is None else out.copy_(result)
    arguments = input, expert_weights, routing, input_mode, route_weights, out, stream
    return plan_matmul(*arguments, allow_large_weights, warming=False)[1]


def warmup_routed_grouped_matmul(
    input: Any,
    expert_weights: Any,
    routing: MoeRouting,
    input_mode: MoeInputMode,
    route_weights: Any = None,
    *,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> list[CacheKey]:
    """Compiles what the same call to `routed_grouped_matmul` needs. Any array may be a spec."""
    arguments = input, expert_weights, routing, input_mode, route_weights, out, stream
    work, _ = plan_matmul(*arguments, allow_large_weights, warming=True)
    return [run() for _, run in work.warm_jobs()]


def plan_matmul(
    input: Any,
    expert_weights: Any,
    routing: MoeRouting,
    input_mode: MoeInputMode,
    route_weights: Any,
    out: Any,
    stream: Any,
    allow_large_weights: bool,
    warming: bool,
) -> tuple[Work, Any]:
    require(routing)
    if not isinstance(input_mode, MoeInputMode):
        raise ArgumentError(
            f"Argument `input_mode` is {input_mode!r}. Pass MoeInputMode.TOKEN_ROWS or ROUTED_ROWS."
        )
    weights = checks.weights(
        "expert_weights", expert_weights, routing.num_experts, allow_large_weights
    )
    (_, n, k), routes = weights.shape, routing.tokens * routing.top_k
    routes_per_row = routing.top_k if input_mode is MoeInputMode.TOKEN_ROWS else 1
    reason = f"the routing's rows in mode {input_mode.name}, by in_features of `expert_weights`"
    views = [checks.rows("input", input, (routes // routes_per_row, k), reason), weights]
    if route_weights is not None:
        views.append(checks.route_weights(route_weights, routing.tokens, routing.top_k))
    views += checks.output(out, (routes, n), views)
    work = Work([*views, routing._view()], stream, warming)
    if out is None:
        out = work.empty((routes, n), "bfloat16")
    launch_gemm(work, routing, input, expert_weights, out, route_weights, n, k, routes_per_row)
    return work, out


def launch_gemm(
    work: Work,
    routing: MoeRouting,
    x: Any,
    weights: Any,
    out: Any,
    route_weights: Any,
    n: int,
    k: int,
    routes_per_row: int,
    *,
    sorted_out: bool = False,
    gated: bool = False,
) -> None:
    blocks = routing._owners.shape[0] - 1
    if not blocks:
        return
    rows = routing._rows
    architecture, multiprocessors = tiles.machine(work.device)
    halves = 2 if gated else 1
    tile = tiles.choose(architecture, blocks, rows, n * halves, k, routes_per_row == SORTED)
    grid = blocks * -(-n * halves // tile.columns)
    persistent = tile.persistent or grid > LARGEST_GRID
    if persistent:
        grid = min(grid, multiprocessors * tile.occupancy)
    work.launch(
        _gemm_with(tile.occupancy, tile.warps),
        (grid,),
        x,
        weights,
        out,
        routing._slots,
        routing._owners,
        route_weights,
        n,
        k,
        routes_per_row,
        sorted_out,
        gated,
        rows,
        tile.columns,
        tile.depth,
        tile.group,
        tile.swap,
        persistent,
        tile.latency,
        rows <= tiles.CHAINED_ROWS and not persistent,
        early=rows <= tiles.CHAINED_ROWS and not persistent,
    )


@cache
def _gemm_with(occupancy: int, warps: int | None) -> TileKernel:
    return grouped_gemm.replace_hints(occupancy=occupancy, num_worker_warps=warps)
