"""The grouped GEMM, and the weighted sum that ends a layer."""

import math
from typing import TypeAlias

import cuda.tile as ct

from ...compiler import frontend
from ...kernel import tile_kernel
from ..configs import SORTED, GemmConfig
from .chaining import follow_previous

Int: TypeAlias = ct.Constant[int]
Part = tuple[int, int]
"""The first row of a part of a block, and its number of rows."""
ZERO = ct.PaddingMode.ZERO
_LOG2_E = math.log2(math.e)


def _range(start: int, size: int) -> ct.Tile:
    return start + ct.arange(size, dtype=ct.int32)


def _segments(
    rows: ct.Tile, live: ct.Tile, tile: int, width: int, row_length: int
) -> tuple[ct.Tile, ct.Tile]:
    """Offsets and mask of one tile of columns in each of the rows.

    With a constant `row_length` the compiler sees that the rows are aligned. It then copies them
    16 bytes at a time and pipelines the gather, which is otherwise several times slower.
    """
    columns, live = _range(tile * width, width)[None, :], live[:, None]
    mask = live if row_length % width == 0 else live & (columns < row_length)
    return (rows * row_length)[:, None] + columns, mask


@tile_kernel(do_not_specialize=("slots", "owners", "route_weights"))
def grouped_gemm(
    x: ct.Array,
    weights: ct.Array,
    out: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    route_weights: ct.Array | None,
    config: ct.Constant[GemmConfig],
) -> None:
    """Multiplies each block of slots by its expert."""
    N, K, ROUTES_PER_ROW, GATED = config.n, config.k, config.routes_per_row, config.gated
    tiles = config.tiles
    BM, BN, BK = config.rows, tiles.columns, tiles.depth
    GROUP, SWAP, LATENCY = tiles.group, tiles.swap, tiles.latency
    if config.chained:
        follow_previous()
    width = BN // 2 if GATED else BN
    columns = ct.cdiv(N, width)
    # A tile's sides are powers of two, so a block of 160 rows is two parts.
    extra = BM - ct.static_eval(1 << BM.bit_length() - 1)
    parts = ((0, BM - extra), (BM - extra, extra)) if extra else ((0, BM),)
    step = extra if extra else BM

    def in_slot_order(array: ct.Array, m: int, part: Part, size: int) -> tuple[ct.TiledView, int]:
        if ct.static_eval(frontend.exporting.get() == "13.2"):  # it has no traversal_steps
            own = array.slice(0, m * BM + part[0], m * BM + part[0] + part[1])
            return own.tiled_view((part[1], size), padding_mode=ZERO), 0
        view = array.tiled_view((part[1], size), padding_mode=ZERO, traversal_steps=(step, size))
        return view, m * (BM // step) + part[0] // step

    def load_rows(m: int, k: int, part: Part, route: ct.Tile) -> ct.Tile:
        if ROUTES_PER_ROW == SORTED:
            view, row = in_slot_order(x, m, part, BK)
            return view.load((row, k), latency=LATENCY)
        offsets, mask = _segments(max(route, 0) // ROUTES_PER_ROW, route >= 0, k, BK, K)
        return x.get_raw_memory().load_offset(offsets, mask=mask, latency=LATENCY)

    def multiply(rows: ct.Tile, w: ct.Tile, acc: ct.Tile) -> ct.Tile:
        # Hopper's MMA wants 64 rows on its left, which few routes cannot give and weights can.
        return ct.mma(w, rows.transpose(), acc) if SWAP else ct.mma(rows, w.transpose(), acc)

    def finish(m: int, n: int, part: Part, route: ct.Tile, active: bool, acc: ct.Tile) -> None:
        if GATED:
            half = (width, part[1]) if SWAP else (part[1], width)
            gate = ct.extract(acc, (0, 0), half)
            up = ct.extract(acc, (1, 0) if SWAP else (0, 1), half)
            damping = 1 + ct.exp2(gate * -_LOG2_E, flush_to_zero=True)
            acc = ct.truediv(gate, damping, rounding_mode=ct.RoundingMode.APPROX) * up
        if route_weights is not None:
            scale = route_weights.get_raw_memory().load_offset(route, mask=(route >= 0) & active)
            acc = acc * (scale[None, :] if SWAP else scale[:, None])
        result = acc.astype(out.dtype).transpose() if SWAP else acc.astype(out.dtype)
        if config.sorted_out:
            view, row = in_slot_order(out, m, part, width)
            view.store((row, n), result)
        else:
            offsets, mask = _segments(route, route >= 0, n, width, N)
            out.get_raw_memory().store_offset(offsets, result, mask=mask)

    def compute(tile: int, blocks: int) -> None:
        # GROUP blocks go through the columns together, to share weights in L2.
        first = tile // (GROUP * columns) * GROUP
        height = 1 if GROUP == 1 else min(blocks - first, GROUP)
        m, n = first + tile % (GROUP * columns) % height, tile % (GROUP * columns) // height
        expert = ct.gather(owners, m, check_bounds=False)
        active = (expert >= 0) & (expert < weights.shape[0])
        routes = tuple(
            ct.gather(slots, _range(m * BM + part[0], part[1]), check_bounds=False)
            for part in ct.static_iter(parts)
        )
        accs = tuple(
            ct.zeros((BN, part[1]) if SWAP else (part[1], BN), ct.float32)
            for part in ct.static_iter(parts)
        )
        for k in range(ct.where(active, ct.cdiv(K, BK), 0)):
            rows = tuple(
                load_rows(m, k, parts[i], routes[i]) for i in ct.static_iter(range(len(parts)))
            )
            index = (expert, 0, n, k) if GATED else (expert, n, k)
            shape = (1, 2, width, BK) if GATED else (1, BN, BK)
            w = ct.load(weights, index, shape, padding_mode=ZERO, latency=LATENCY).reshape((BN, BK))
            accs = tuple(multiply(rows[i], w, accs[i]) for i in ct.static_iter(range(len(parts))))
        for i in ct.static_iter(range(len(parts))):
            finish(m, n, parts[i], routes[i], active, accs[i])

    if tiles.persistent:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
        for tile in range(ct.bid(0), used * columns, ct.num_blocks(0)):
            compute(tile, used)
    else:
        compute(ct.bid(0), owners.shape[0] - 1)


@tile_kernel(do_not_specialize=("positions", "route_weights"))
def sum_routes(
    rows: ct.Array,
    positions: ct.Array | None,
    route_weights: ct.Array,
    out: ct.Array,
    N: Int,
    TOP_K: Int,
    TOKENS: Int,
    WIDTH: Int,
) -> None:
    """Weights and adds up each token's rows: in slot order, or with no `positions` route order."""
    follow_previous()
    n, token = ct.bid(0), _range((ct.bid(2) * ct.num_blocks(1) + ct.bid(1)) * TOKENS, TOKENS)
    live = token < out.shape[0]
    total = ct.zeros((TOKENS, WIDTH), ct.float32)
    for choice in ct.static_iter(range(TOP_K)):
        route = token * TOP_K + choice
        weight = route_weights.get_raw_memory().load_offset(route, mask=live)
        source = route if positions is None else ct.gather(positions, route)
        offsets, mask = _segments(source.astype(ct.int64), live, n, WIDTH, N)
        row = rows.get_raw_memory().load_offset(offsets, mask=mask).astype(ct.float32)
        # An inactive route's zeros stay zeros, whatever its weight.
        total += row * ct.where(row == 0, 0.0, weight[:, None])
    offsets, mask = _segments(token, live, n, WIDTH, N)
    out.get_raw_memory().store_offset(offsets, total.astype(out.dtype), mask=mask)
