"""The grouped GEMM, with a layer's bias and activation in its epilogue."""

import cuda.tile as ct

from ...compiler import frontend
from ...kernel import tile_kernel
from ..configs import (
    EVERY_BLOCK,
    GROUP,
    PLAIN_BLOCKS,
    SORTED,
    TALL_BLOCKS,
    TALL_ROWS,
    GemmConfig,
    Tiles,
)
from .activations import activate
from .addressing import ZERO, indices, load_floats, segments, store_rows
from .chaining import follow_previous, wait_for_previous
from .weights import (
    is_gated,
    is_paired,
    load_scales,
    load_weights,
    rows_of_expert,
    scales_of_step,
    widened,
)

Part = tuple[int, int]
"""The first row of a part of a tile, and its number of rows."""


@tile_kernel(
    do_not_specialize=("weight_scales", "slots", "owners", "queue", "route_weights", "bias")
)
def grouped_gemm(
    x: ct.Array,
    x_scales: ct.Array | None,
    weights: ct.Array,
    weight_scales: ct.Array | None,
    out: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    queue: ct.Array | None,
    route_weights: ct.Array | None,
    bias: ct.Array | None,
    preactivations: ct.Array | None,
    config: ct.Constant[GemmConfig],
    tiles: ct.Constant[Tiles],
) -> None:
    """Multiplies each block of slots by its expert.

    `x_scales[k, row]` belongs to step `k` of an FP8 input. `preactivations` receives each route's
    gates and then its ups, for the backward pass.
    """
    N, K, ROUTES_PER_ROW, activation = config.n, config.k, config.routes_per_row, config.activation
    HALVES, scaling = 2 if is_gated(config) else 1, config.scaling
    BM, BN, BK = config.rows, tiles.columns, tiles.depth
    TOGETHER, SWAP, LATENCY = tiles.group, tiles.swap, tiles.latency
    ct.static_assert(x_scales is None or BK == GROUP or K <= BK, "FP8 steps are one group deep")
    ct.static_assert(scaling is None or BK <= GROUP, "A step has one scale for each column")
    if config.share == TALL_BLOCKS:
        # This launch runs beside that of the plain blocks. It need only not end before it.
        if ct.bid(0) == ct.num_blocks(0) - 1:
            wait_for_previous()
    elif tiles.chained or config.share != EVERY_BLOCK:
        follow_previous()
    width = BN // HALVES
    columns = ct.cdiv(N, width)
    # A tile's sides are powers of two, so a tall one is two parts.
    parts = ((0, BM), (BM, TALL_ROWS - BM)) if config.share == TALL_BLOCKS else ((0, BM),)
    step = parts[-1][1]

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
        offsets, mask = segments(max(route, 0) // ROUTES_PER_ROW, route >= 0, k, BK, K)
        return x.get_raw_memory().load_offset(offsets, mask=mask, latency=LATENCY)

    def by_row(values: ct.Tile) -> ct.Tile:
        return values[None, :] if SWAP else values[:, None]

    def by_column(values: ct.Tile) -> ct.Tile:
        return values[:, None] if SWAP else values[None, :]

    def multiply(rows: ct.Tile, w: ct.Tile, acc: ct.Tile) -> ct.Tile:
        # Hopper's MMA wants 64 rows on its left, which few routes cannot give and weights can.
        left, right = (w, rows) if SWAP else (rows, w)
        return ct.mma(left, right.transpose(), acc, use_fast_acc=x_scales is not None)

    def multiply_fp8(
        m: int, n: int, k: int, expert: int, route: ct.Tile, rows: ct.Tile, w: ct.Tile, acc: ct.Tile
    ) -> ct.Tile:
        """The tensor cores add only one step's products. The steps are added in float32."""
        zeros = ct.zeros(acc.shape, ct.float32)
        if tiles.serial:
            # Still zeros. Unless they seem to need `acc`, tileiras overlaps two steps and spills.
            zeros = ct.where(ct.bid(0) < 0, acc, zeros)
        products = multiply(rows, w, zeros)
        if ROUTES_PER_ROW == SORTED:
            scale = ct.load(x_scales, (k, m), (1, BM), latency=LATENCY).reshape((BM,))
        else:
            offsets = k * x_scales.shape[1] + max(route, 0) // ROUTES_PER_ROW
            scale = x_scales.get_raw_memory().load_offset(offsets)
        scale = by_row(scale)
        if scaling.column_stride != 0:
            scale = by_column(scales_of_step(weight_scales, expert, n, k, config, tiles)) * scale
        return acc + products * scale

    def half_of(acc: ct.Tile, half: int, rows: int) -> ct.Tile:
        """The gates or the ups."""
        shape = (width, rows) if SWAP else (rows, width)
        if is_paired(config) and SWAP:
            acc = ct.extract(acc.reshape((width, 2, rows)), (0, half, 0), (width, 1, rows))
        elif is_paired(config):
            acc = ct.extract(acc.reshape((rows, width, 2)), (0, 0, half), (rows, width, 1))
        elif is_gated(config):
            acc = ct.extract(acc, (half, 0) if SWAP else (0, half), shape)
        return acc.reshape(shape)

    def finish(m: int, n: int, part: Part, route: ct.Tile, active: bool, acc: ct.Tile) -> None:
        halves = tuple(half_of(acc, half, part[1]) for half in ct.static_iter(range(HALVES)))
        if preactivations is not None:
            for half in ct.static_iter(range(HALVES)):
                kept = halves[half].astype(out.dtype)
                row = route.astype(ct.int64) * HALVES + half
                store_rows(
                    preactivations, row, route >= 0, n, kept.transpose() if SWAP else kept, N
                )
        acc = halves[0] if activation is None else activate(halves, activation)
        if route_weights is not None:
            acc = acc * by_row(load_floats(route_weights, route, (route >= 0) & active))
        result = acc.astype(out.dtype).transpose() if SWAP else acc.astype(out.dtype)
        if config.sorted_out:
            view, row = in_slot_order(out, m, part, width)
            view.store((row, n), result)
        else:
            offsets, mask = segments(route, route >= 0, n, width, N)
            out.get_raw_memory().store_offset(offsets, result, mask=mask)

    def compute(tile: int, count: int) -> None:
        """`count` is the number of tiles in a column."""
        # Several of them go through the columns together, to share weights in L2.
        first = tile // (TOGETHER * columns) * TOGETHER
        height = 1 if TOGETHER == 1 else min(count - first, TOGETHER)
        m, n = first + tile % (TOGETHER * columns) % height, tile % (TOGETHER * columns) // height
        if config.share != EVERY_BLOCK:
            m = ct.gather(
                queue,
                2 + m if config.share == PLAIN_BLOCKS else queue.shape[0] - 1 - m,
                check_bounds=False,
            )
        expert = ct.gather(owners, m, check_bounds=False)
        active = (expert >= 0) & (expert < weights.shape[0])
        routes = tuple(
            ct.gather(slots, indices(m * BM + part[0], part[1]), check_bounds=False)
            for part in ct.static_iter(parts)
        )
        accs = tuple(
            ct.zeros((BN, part[1]) if SWAP else (part[1], BN), ct.float32)
            for part in ct.static_iter(parts)
        )
        row, exists = rows_of_expert(indices(0, BN), n, config, tiles)
        # Starting the accumulators from the bias would spill registers.
        if bias is not None:
            terms = by_column(load_floats(bias, expert * (HALVES * N) + row, active & exists))
        for k in range(ct.where(active, ct.cdiv(K, BK), 0)):
            rows = tuple(
                load_rows(m, k, parts[i], routes[i]) for i in ct.static_iter(range(len(parts)))
            )
            w = load_weights(weights, expert, n, k, config, tiles)
            if x_scales is not None:
                accs = (multiply_fp8(m, n, k, expert, routes[0], rows[0], w, accs[0]),)
            else:
                if scaling is not None:
                    w = widened(w, weight_scales, expert, n, k, config, tiles).astype(x.dtype)
                accs = tuple(
                    multiply(rows[i], w, accs[i]) for i in ct.static_iter(range(len(parts)))
                )
        for i in ct.static_iter(range(len(parts))):
            acc = accs[i]
            if scaling is not None and scaling.column_stride == 0:
                live = active & exists if scaling.row_stride != 0 else active
                scale = load_scales(weight_scales, scaling, expert, row, 0, live)
                acc = acc * (by_column(scale) if scaling.row_stride != 0 else scale)
            finish(m, n, parts[i], routes[i], active, acc if bias is None else acc + terms)

    if config.share == EVERY_BLOCK:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
    else:
        used = ct.gather(queue, 0 if config.share == PLAIN_BLOCKS else 1, check_bounds=False)
    if tiles.persistent and ROUTES_PER_ROW == SORTED and config.sorted_out:
        for tile in range(ct.bid(0), used * columns, ct.num_blocks(0)):
            compute(tile, used)
    elif tiles.persistent:
        # tileiras merges nested `for` loops, and with a gather or a scatter inside it then spills.
        tile = ct.bid(0)
        while tile < used * columns:
            compute(tile, used)
            tile += ct.num_blocks(0)
    elif config.share == EVERY_BLOCK:
        compute(ct.bid(0), ct.num_blocks(0) // columns)
    elif ct.bid(0) < used * columns:
        compute(ct.bid(0), used)
