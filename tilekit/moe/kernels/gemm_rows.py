"""Where a part of a GEMM's tile reads its rows, and where it stores its results."""

import cuda.tile as ct

from ...compiler import frontend
from ..common.addressing import ZERO, divided, indices, segments, store_rows
from ..common.configs import CONTIGUOUS, SORTED, TALL_BLOCKS, TALL_ROWS, UNPADDED, GemmConfig
from ..common.planes import in_planes, store_in_planes
from ..formats.loading import GemmTile, Part

Span = tuple[int, int]
"""Of contiguous or unpadded rows: those that belong to a block's routes."""
_CLEARED = 32, 256


def span_of(slots: ct.Array, m: int, config: GemmConfig) -> Span:
    BM, first = config.rows, m * config.rows
    if config.routes_per_row == CONTIGUOUS or config.contiguous_out:
        first = max(ct.gather(slots, m * BM, check_bounds=False), 0)
    elif config.routes_per_row != UNPADDED:
        return 0, 0
    return first, first + BM + min(ct.gather(slots, m * BM + BM - 1, check_bounds=False), 0)


def _in_slot_order(
    array: ct.Array, at: GemmTile, part: Part, size: int
) -> tuple[ct.TiledView, int]:
    BM, shape = at.config.rows, (part.height, size)
    if ct.static_eval(frontend.exporting.get() == "13.2"):  # it has no traversal_steps
        own = array.slice(0, at.m * BM + part.top, at.m * BM + part.top + part.height)
        return own.tiled_view(shape, padding_mode=ZERO), 0
    step = TALL_ROWS - BM if at.config.share == TALL_BLOCKS else part.height
    view = array.tiled_view(shape, padding_mode=ZERO, traversal_steps=(step, size))
    return view, at.m * (BM // step) + part.top // step


def load(x: ct.Array, at: GemmTile, part: Part, span: Span, k: int) -> ct.Tile:
    ROUTES_PER_ROW, BK, LATENCY = at.config.routes_per_row, at.tiles.depth, at.tiles.latency
    HAS_STEPS = ct.static_eval(frontend.exporting.get() != "13.2")
    if ROUTES_PER_ROW == UNPADDED or (ROUTES_PER_ROW == CONTIGUOUS and not HAS_STEPS):
        index, shape = (part.top // part.height, k), (part.height, BK)
        return ct.load(x.slice(0, *span), index, shape, padding_mode=ZERO, latency=LATENCY)
    if ROUTES_PER_ROW == CONTIGUOUS:
        # It runs on into the next expert's rows, whose results are not stored.
        rows = x.tiled_view((part.height, BK), padding_mode=ZERO, traversal_steps=(1, BK))
        return rows.load((span[0] + part.top, k), latency=LATENCY)
    if ROUTES_PER_ROW == SORTED:
        view, row = _in_slot_order(x, at, part, BK)
        return view.load((row, k), latency=LATENCY)
    sources = max(part.routes, 0) // ROUTES_PER_ROW
    offsets, mask = segments(sources, part.routes >= 0, k, BK, at.config.k)
    return x.get_raw_memory().load_offset(offsets, mask=mask, latency=LATENCY)


def store(out: ct.Array, at: GemmTile, part: Part, span: Span, piece: int, result: ct.Tile) -> None:
    config, width = at.config, result.shape[1]
    if config.out_in_planes and width < config.period:
        row = indices(at.m * config.rows + part.top, part.height)
        store_in_planes(out, row, at.n, result, config.out_columns, config.period)
    elif config.sorted_out:
        ordered = in_planes(result, config.period) if config.out_in_planes else result
        view, row = _in_slot_order(out, at, part, width)
        view.store((row, at.n), ordered)
    elif config.contiguous_out:
        if at.tiles.persistent or span[0] < span[1]:  # only the others meet unused blocks
            ct.store(out.slice(0, *span), (part.top // part.height, at.n), result)
    else:
        row = part.routes * config.pieces + piece
        offsets, mask = segments(row, part.routes >= 0, at.n, width, config.n)
        out.get_raw_memory().store_offset(offsets, result, mask=mask)


def clear_after(out: ct.Array, at: GemmTile, part: Part, width: int) -> None:
    """The rest of a block in slot order. By TMA, the zeros would go through shared memory."""
    BM, END = at.config.rows, part.top + part.height
    if END < BM:
        rest, zeros = indices(at.m * BM + END, BM - END), ct.zeros((BM - END, width), out.dtype)
        store_rows(out, rest, rest >= 0, at.n, zeros, at.config.out_columns)


def clear_inactive(
    out: ct.Array, slots: ct.Array, first: int, count: int, config: GemmConfig
) -> None:
    """The whole grid stores zeros as the results of those blocks, whose rows follow on."""
    (HEIGHT, WIDTH), N = _CLEARED, config.out_columns
    top, end = first * config.rows, (first + count) * config.rows
    if config.contiguous_out:
        end = out.shape[0]
        top = ct.gather(slots, top, mask=count > 0, padding_value=end)
    ACROSS = ct.cdiv(N, WIDTH)
    for tile in range(ct.bid(0), ct.cdiv(end - top, HEIGHT) * ACROSS, ct.num_blocks(0)):
        step, n = divided(tile, ACROSS)
        row = indices(top + step * HEIGHT, HEIGHT)
        store_rows(out, row, row < end, n, ct.zeros(_CLEARED, out.dtype), N)
