"""The grouped GEMM, with a layer's bias and activation in its epilogue."""

from typing import Any

import cuda.tile as ct

from ...compiler import frontend
from ...kernel import tile_kernel
from ..configs import SORTED, GemmConfig
from .activations import activate
from .addressing import ZERO, indices, load_floats, segments, store_rows
from .chaining import follow_previous

Part = tuple[int, int]
"""The first row of a part of a block, and its number of rows."""


@tile_kernel(do_not_specialize=("slots", "owners", "route_weights", "bias"))
def grouped_gemm(
    x: ct.Array,
    weights: ct.Array,
    out: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    route_weights: ct.Array | None,
    bias: ct.Array | None,
    preactivations: ct.Array | None,
    config: ct.Constant[GemmConfig],
) -> None:
    """Multiplies each block of slots by its expert.

    `preactivations` receives each route's gates and then its ups, for the backward pass.
    """
    N, K, ROUTES_PER_ROW, activation = config.n, config.k, config.routes_per_row, config.activation
    GATED = activation is not None and activation.gated
    INTERLEAVED = activation is not None and activation.interleaved
    HALVES = 2 if GATED else 1
    # A tile's columns are its gates and then its ups, unless they lie in pairs in memory.
    PAIRED = INTERLEAVED and config.transposed
    tiles = config.tiles
    BM, BN, BK = config.rows, tiles.columns, tiles.depth
    GROUP, SWAP, LATENCY = tiles.group, tiles.swap, tiles.latency
    if config.chained:
        follow_previous()
    width = BN // HALVES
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
        offsets, mask = segments(max(route, 0) // ROUTES_PER_ROW, route >= 0, k, BK, K)
        return x.get_raw_memory().load_offset(offsets, mask=mask, latency=LATENCY)

    def rows_of_expert(n: int) -> tuple[ct.Tile, ct.Tile]:
        """The row of an expert's matrix behind each column of the tile, and whether it exists."""
        lane = indices(0, BN)
        if PAIRED or not GATED:
            row = n * BN + lane
            exists = row < HALVES * N
        else:
            column, half = n * width + lane % width, lane // width
            row, exists = column * 2 + half if INTERLEAVED else column + half * N, column < N
        return row, True if N % width == 0 else exists

    def load_weights(expert: int, n: int, k: int) -> ct.Tile:
        """As [BN, BK], however they are stored."""

        def load(index: tuple[int, ...], shape: tuple[int, ...], order: Any = "C") -> ct.Tile:
            return ct.load(weights, index, shape, order=order, padding_mode=ZERO, latency=LATENCY)

        if not config.transposed and GATED:
            order = (0, 2, 1, 3) if INTERLEAVED else "C"
            w = load((expert, 0, n, k), (1, 2, width, BK), order).reshape((BN, BK))
        elif not config.transposed:
            w = load((expert, n, k), (1, BN, BK)).reshape((BN, BK))
        elif PAIRED or not GATED:
            w = load((expert, k, n), (1, BK, BN)).reshape((BK, BN)).transpose()
        else:  # by TMA, this tile would reach the MMA through registers
            (row, exists), depth = rows_of_expert(n), indices(k * BK, BK)[:, None]
            own = weights.slice(0, expert, expert + 1).get_raw_memory()
            mask = exists if K % BK == 0 else exists & (depth < K)
            w = own.load_offset(depth * (2 * N) + row, mask=mask, latency=LATENCY).transpose()
        return w

    def load_bias(expert: int, active: bool, n: int) -> ct.Tile:
        row, exists = rows_of_expert(n)
        return load_floats(bias, expert * (HALVES * N) + row, active & exists)

    def multiply(rows: ct.Tile, w: ct.Tile, acc: ct.Tile) -> ct.Tile:
        # Hopper's MMA wants 64 rows on its left, which few routes cannot give and weights can.
        return ct.mma(w, rows.transpose(), acc) if SWAP else ct.mma(rows, w.transpose(), acc)

    def half_of(acc: ct.Tile, half: int, rows: int) -> ct.Tile:
        """The gates or the ups."""
        shape = (width, rows) if SWAP else (rows, width)
        if PAIRED and SWAP:
            acc = ct.extract(acc.reshape((width, 2, rows)), (0, half, 0), (width, 1, rows))
        elif PAIRED:
            acc = ct.extract(acc.reshape((rows, width, 2)), (0, 0, half), (rows, width, 1))
        elif GATED:
            acc = ct.extract(acc, (half, 0) if SWAP else (0, half), shape)
        return acc.reshape(shape)

    def finish(
        m: int,
        n: int,
        part: Part,
        route: ct.Tile,
        active: bool,
        acc: ct.Tile,
        terms: ct.Tile | None,
    ) -> None:
        if terms is not None:
            acc = acc + (terms[:, None] if SWAP else terms[None, :])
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
            scale = load_floats(route_weights, route, (route >= 0) & active)
            acc = acc * (scale[None, :] if SWAP else scale[:, None])
        result = acc.astype(out.dtype).transpose() if SWAP else acc.astype(out.dtype)
        if config.sorted_out:
            view, row = in_slot_order(out, m, part, width)
            view.store((row, n), result)
        else:
            offsets, mask = segments(route, route >= 0, n, width, N)
            out.get_raw_memory().store_offset(offsets, result, mask=mask)

    def compute(tile: int, blocks: int) -> None:
        # GROUP blocks go through the columns together, to share weights in L2.
        first = tile // (GROUP * columns) * GROUP
        height = 1 if GROUP == 1 else min(blocks - first, GROUP)
        m, n = first + tile % (GROUP * columns) % height, tile % (GROUP * columns) // height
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
        # Starting the accumulators from the bias would spill registers.
        terms = None if bias is None else load_bias(expert, active, n)
        for k in range(ct.where(active, ct.cdiv(K, BK), 0)):
            rows = tuple(
                load_rows(m, k, parts[i], routes[i]) for i in ct.static_iter(range(len(parts)))
            )
            w = load_weights(expert, n, k)
            accs = tuple(multiply(rows[i], w, accs[i]) for i in ct.static_iter(range(len(parts))))
        for i in ct.static_iter(range(len(parts))):
            finish(m, n, parts[i], routes[i], active, accs[i], terms)

    if tiles.persistent:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
        for tile in range(ct.bid(0), used * columns, ct.num_blocks(0)):
            compute(tile, used)
    else:
        compute(ct.bid(0), owners.shape[0] - 1)
