"""The grouped GEMM, with a layer's bias and activation in its epilogue."""

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import divided, hidden_zero, indices, joined, load_floats, store_rows
from ..common.configs import TALL_BLOCKS, TALL_ROWS, GemmConfig, Tiles
from ..formats import Format
from ..formats.loading import GemmTile, Part, Sums
from . import gemm_rows, scheduling
from .activations import activate
from .gemm_rows import Span


@tile_kernel(
    do_not_specialize=(
        "weight_scales",
        "slots",
        "owners",
        "queue",
        "window",
        "route_weights",
        "bias",
        "half",
    )
)
def grouped_gemm(
    x: ct.Array,
    x_scales: ct.Array | None,
    weights: ct.Array,
    weight_scales: tuple[ct.Array | None, ...],
    tiled_scales: ct.Array | None,
    out: ct.Array,
    out_scales: ct.Array | None,
    slots: ct.Array,
    owners: ct.Array,
    queue: ct.Array | None,
    window: ct.Array | None,
    route_weights: ct.Array | None,
    bias: ct.Array | None,
    preactivations: ct.Array | None,
    half: int | None,
    format: ct.Constant[Format],
    config: ct.Constant[GemmConfig],
    tiles: ct.Constant[Tiles],
) -> None:
    """Multiplies each block of slots by its expert.

    `preactivations` receives each route's gates and then its ups, for the backward pass. With a
    `window`, `weights` has only the experts that it names, and only their blocks are multiplied.
    """
    N, K, activation = config.n, config.k, config.activation
    HALVES, BM, BN, BK = config.halves, config.rows, tiles.columns, tiles.depth
    SWAP, PIECES = tiles.swap, config.pieces
    scheduling.start(half, config, tiles)
    width = BN // HALVES
    columns = ct.cdiv(config.out_columns, width)
    DTYPE = ct.static_eval(getattr(ct, config.rounds_out_from, out.dtype))
    WHOLE = (BM, TALL_ROWS - BM) if config.share == TALL_BLOCKS else (BM,)
    ALL_ACTIVE, end_expert = scheduling.leaves_inactive(config, tiles, window), weights.shape[0]
    if window is not None:
        first_expert, end_expert = tuple(
            ct.gather(window, i, check_bounds=False) for i in ct.static_iter(range(2, 4))
        )

    def half_of(acc: ct.Tile, which: int, rows: int) -> ct.Tile:
        """The gates or the ups."""
        shape = (width, rows) if SWAP else (rows, width)
        if config.is_paired and SWAP:
            acc = ct.extract(acc.reshape((width, 2, rows)), (0, which, 0), (width, 1, rows))
        elif config.is_paired:
            acc = ct.extract(acc.reshape((rows, width, 2)), (0, 0, which), (rows, width, 1))
        elif config.is_gated:
            acc = ct.extract(acc, (which, 0) if SWAP else (0, which), shape)
        return acc.reshape(shape)

    def finish(at: GemmTile, part: Part, acc: ct.Tile) -> ct.Tile:
        n, active, route = at.n, at.is_active, part.routes
        halves = tuple(half_of(acc, i, part.height) for i in ct.static_iter(range(HALVES)))
        if preactivations is not None:
            for i in ct.static_iter(range(HALVES)):
                kept = halves[i].astype(DTYPE)
                row = route.astype(ct.int64) * HALVES + i
                live = route >= 0 if config.out_columns == N else (route >= 0) & (n * width < N)
                store_rows(preactivations, row, live, n, kept.transpose() if SWAP else kept, N)
        acc = halves[0] if activation is None else activate(halves, activation)
        if route_weights is not None:
            acc = acc * at.by_row(load_floats(route_weights, route, (route >= 0) & active))
        result = acc.astype(DTYPE).transpose() if SWAP else acc.astype(DTYPE)
        if config.out_columns != N:
            result = ct.where(indices(n * width, width)[None, :] < N, result, 0)
        return result

    def compute(m: int, places: scheduling.Places) -> None:
        expert, span = ct.gather(owners, m, check_bounds=False), gemm_rows.span_of(slots, m, config)
        SHRINKS, HALF, QUARTER = tiles.shrinks and config.share != TALL_BLOCKS, BM // 2, BM // 4
        LEAST = HALF + QUARTER if tiles.by_quarters else HALF

        def has_more_than(routes: int) -> bool:
            return ct.gather(slots, m * BM + routes, check_bounds=False) >= 0

        # Under a branch in a loop, each tile would build its TMA descriptors for itself.
        block = m, expert, span
        if out_scales is not None:
            scheduling.for_each_place(multiply_and_round, places, *block)
        elif not SHRINKS or has_more_than(LEAST):
            scheduling.for_each_place(multiply, places, *block, WHOLE)
        elif tiles.by_quarters and has_more_than(HALF):
            scheduling.for_each_place(multiply, places, *block, (HALF, QUARTER))
        else:
            scheduling.for_each_place(multiply, places, *block, (HALF,))

    def multiply_and_round(place: int, m: int, expert: int, span: Span) -> None:
        """The tiles whose results share their scales."""
        COUNT = format.rounded_columns // width
        held = tuple(ct.zeros((BM, width), DTYPE) for _ in ct.static_iter(range(COUNT)))
        # Unrolled, each tile would have a pipeline of its own, and too little memory for it.
        for i in range(COUNT + hidden_zero()):
            held = *held[1:], multiply(place * COUNT + i, m, expert, span, WHOLE)
        format.store_rounded(out, out_scales, m, place, joined(held))

    def multiply(place: int, m: int, expert: int, span: Span, HEIGHTS: tuple[int, ...]) -> ct.Tile:
        """A tile of one or two parts. It gives the last one's results, for any rounding."""
        piece, n = divided(place, columns) if PIECES > 1 else (0, place)
        # tileiras fails on a short loop of dense steps if it can tell their number.
        active = hidden_zero() == 0 if ALL_ACTIVE else (expert >= 0) & (expert < end_expert)
        if config.out_columns != N:
            active = active & (n * width < N)
        # With a bias, a strip would spill. So each tile loads its routes anew, and its bias late.
        is_tight = bias is not None and scheduling.takes_strips(config, tiles)
        top = m * BM + (place >> 31 if is_tight else 0)
        parts = tuple(
            Part(first, ct.gather(slots, indices(top + first, height), check_bounds=False))
            for first, height in ct.static_iter(zip((0, HEIGHTS[0]), HEIGHTS, strict=False))
        )
        at = GemmTile(
            weights,
            weight_scales,
            tiled_scales,
            x_scales,
            x.dtype,
            expert if window is None else expert - first_expert,
            active,
            m,
            n,
            config,
            tiles,
        )
        accs = tuple(
            format.first_sums(at, (BN, height) if SWAP else (height, BN))
            for height in ct.static_iter(HEIGHTS)
        )
        row, exists = at.rows_of_expert(indices(0, BN))

        def load_terms() -> ct.Tile:
            has_terms = active & exists & (piece == 0)
            return at.by_column(load_floats(bias, expert * (HALVES * N) + row, has_terms))

        # Starting the accumulators from the bias would spill registers.
        terms = None if bias is None or is_tight else load_terms()

        def add_steps(
            accs: tuple[Sums, ...], first: int, COUNT: int, preloaded: ct.Tile | None
        ) -> tuple[Sums, ...]:
            rows = tuple(
                gemm_rows.load(x, at, parts[i], span, first + j)
                for j in ct.static_iter(range(COUNT))
                for i in ct.static_iter(range(len(parts)))
            )
            stored = format.load_steps(at, first, COUNT)
            scales = format.scales_for_steps(at, first, COUNT, preloaded)
            for j in ct.static_iter(range(COUNT)):
                w = format.decode(at, first + j, stored[j], scales[j])
                accs = tuple(
                    format.multiply(at, first + j, parts[i], rows[j * len(parts) + i], w, accs[i])
                    for i in ct.static_iter(range(len(parts)))
                )
            return accs

        STEPS, UNROLL = ct.cdiv(K, BK), tiles.unroll
        OWN_STEPS = config.piece // BK if PIECES > 1 else STEPS
        STRETCH = ct.static_eval(format.steps_with_scales(config, tiles) or OWN_STEPS)
        for offset in ct.static_iter(range(0, OWN_STEPS, STRETCH)):
            start, MOST = piece * OWN_STEPS + offset, min(STRETCH, OWN_STEPS - offset)
            FEWEST = max(0, min(MOST, STEPS - (PIECES - 1) * OWN_STEPS - offset))
            scales = format.preload_scales(at, min(start, STEPS - 1))
            count = MOST if FEWEST == MOST else ct.where(piece < PIECES - 1, MOST, FEWEST)
            for turn in range(ct.where(active, count // UNROLL, 0)):
                accs = add_steps(accs, start + turn * UNROLL, UNROLL, scales)
            if MOST % UNROLL != 0 or FEWEST % UNROLL != 0:
                rest = start + count - count % UNROLL
                for k in range(rest, rest + ct.where(active, count % UNROLL, 0)):
                    accs = add_steps(accs, k, 1, scales)
        terms = load_terms() if is_tight else terms
        for i in ct.static_iter(range(len(parts))):
            acc = format.scaled(at, row, exists, accs[i])
            result = finish(at, parts[i], acc if bias is None else acc + terms)
            if out_scales is None:
                gemm_rows.store(out, at, parts[i], span, piece, result)
        if activation is not None:  # the next GEMM may read the whole block
            gemm_rows.clear_after(out, at, parts[-1], width)
        return result

    if ALL_ACTIVE:  # after the loop, this would make each tile wait for its stores to end
        gemm_rows.clear_inactive(out, slots, *scheduling.inactive_blocks(owners), config)
    ACROSS = columns * PIECES if out_scales is None else N // format.rounded_columns
    scheduling.for_each_tile(compute, ACROSS, owners, queue, window, half, config, tiles)
