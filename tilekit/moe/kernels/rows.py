"""The kernels between the GEMMs, which move and combine whole rows."""

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import Int, indices, load_floats, load_rows, row_group, store_rows
from ..common.chaining import follow_previous
from ..common.configs import RouteGradientConfig
from .activations import activate, gradients

_TABLES = ("slots", "owners", "experts", "block_rows")


@tile_kernel(do_not_specialize=("positions", "route_weights", "owners", "experts"))
def sum_routes(
    rows: ct.Array,
    route_weights: ct.Array | None,
    out: ct.Array,
    positions: ct.Array,
    owners: ct.Array,
    experts: int,
    BLOCK_ROWS: Int,
    IS_SORTED: ct.Constant[bool],
    N: Int,
    TOP_K: Int,
    PIECES: Int,
    TOKENS: Int,
    WIDTH: Int,
) -> None:
    """Weights and adds up each token's rows, which are in slot order or in route order.

    Where the GEMM split its sums, a row is the sum of so many consecutive `PIECES`.
    """
    n, token = ct.bid(0), indices(row_group() * TOKENS, TOKENS)
    live = token < out.shape[0]

    def source_and_weight(route: ct.Tile) -> tuple[ct.Tile, ct.Tile | None]:
        source = ct.gather(positions, route) if IS_SORTED else route
        weight = None if route_weights is None else load_floats(route_weights, route, live)
        if weight is not None:
            # An inactive route's zeros must stay zeros, also under a NaN or an infinity.
            is_odd = ct.isnan(weight * 0)
            slot = source if IS_SORTED else ct.gather(positions, route, mask=is_odd)
            expert = ct.gather(owners, slot // BLOCK_ROWS, mask=is_odd)
            weight = ct.where(expert < experts, weight, 0.0)
        return source, weight

    terms = tuple(source_and_weight(token * TOP_K + i) for i in ct.static_iter(range(TOP_K)))
    follow_previous()  # which writes only `rows`
    total = ct.zeros((TOKENS, WIDTH), ct.float32)
    for source, weight in ct.static_iter(terms):
        row = load_rows(rows, source * PIECES, live, n, WIDTH, N).astype(ct.float32)
        if PIECES > 1:
            for piece in ct.static_iter(range(1, PIECES)):
                row += load_rows(rows, source * PIECES + piece, live, n, WIDTH, N)
            row = row.astype(out.dtype).astype(ct.float32)
        total += row if weight is None else row * weight[:, None]
    store_rows(out, token, live, n, total, N)


def _owner(owners: ct.Array, block: int) -> int:
    """Negative for a block that is unused, or past the last."""
    is_block = block < owners.shape[0] - 1
    return owners.get_raw_memory().load_offset(block, mask=is_block, padding_value=-1)


@tile_kernel(do_not_specialize=(*_TABLES, "route_weights"))
def sort_rows(
    x: ct.Array,
    route_weights: ct.Array | None,
    out: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    experts: int,
    block_rows: int,
    N: Int,
    ROUTES_PER_ROW: Int,
    SLOTS: Int,
    WIDTH: Int,
) -> None:
    """Copies each route's weighted row to its slot, and zeros to the experts' padding."""
    # Blocks that run together have the same columns, so each of `x`'s is read from memory once.
    for group in range(ct.bid(0), slots.shape[0] // SLOTS, ct.num_blocks(0)):
        slot = indices(group * SLOTS, SLOTS)
        route = ct.gather(slots, slot, check_bounds=False)
        expert = _owner(owners, group // (block_rows // SLOTS))
        if (expert >= 0) & (expert < experts):
            for n in range(ct.bid(1), ct.cdiv(N, WIDTH), ct.num_blocks(1)):
                rows = load_rows(x, max(route, 0) // ROUTES_PER_ROW, route >= 0, n, WIDTH, N)
                if route_weights is not None:
                    weight = load_floats(route_weights, route, route >= 0)[:, None]
                    rows = (rows.astype(ct.float32) * weight).astype(out.dtype)
                store_rows(out, slot, slot >= 0, n, rows, N)


@tile_kernel(do_not_specialize=(*_TABLES, "route_weights", "route_weights_gradient", "bias"))
def route_gradients(
    source: ct.Array,
    upstream: ct.Array | None,
    route_weights: ct.Array | None,
    bias: ct.Array | None,
    out_gradient: ct.Array | None,
    weighted: ct.Array | None,
    source_gradient: ct.Array | None,
    route_weights_gradient: ct.Array | None,
    slots: ct.Array,
    owners: ct.Array,
    experts: int,
    block_rows: int,
    config: ct.Constant[RouteGradientConfig],
) -> None:
    """Goes back through `route_weight * (weights @ activation(source) + bias)`, route by route.

    `upstream` is `out_gradient @ weights`, and both are in slot order. So are `weighted`, which
    receives `activation(source)` with or without the weight, and `source_gradient`. Any output may
    be None.
    """
    N, SLOTS, WIDTH, activation = config.n, config.slots, config.width, config.activation
    HALVES = 2 if activation is not None and activation.gated else 1
    expert = _owner(owners, row_group() // (block_rows // SLOTS))
    if expert < 0:
        return
    slot = indices(row_group() * SLOTS, SLOTS)
    route = ct.gather(slots, slot, check_bounds=False)
    every, live = slot >= 0, route >= 0
    products = ct.zeros((SLOTS, WIDTH), ct.float32)

    def read(array: ct.Array, rows: ct.Tile, n: int, row_length: int) -> ct.Tile:
        return load_rows(array, rows, live, n, WIDTH, row_length).astype(ct.float32)

    def write_gradients(n: int, of_halves: tuple[ct.Tile, ...]) -> None:
        """In the order of the first projection's rows."""
        if activation.interleaved:
            pairs = ct.cat((of_halves[0][:, :, None], of_halves[1][:, :, None]), 2)
            store_rows(source_gradient, slot, every, n, pairs.reshape((SLOTS, 2 * WIDTH)), 2 * N)
        else:
            for half in ct.static_iter(range(HALVES)):
                row = slot.astype(ct.int64) * HALVES + half
                store_rows(source_gradient, row, every, n, of_halves[half], N)

    if expert < experts:
        weight = 1.0 if route_weights is None else load_floats(route_weights, route, live)[:, None]
        first = (max(route, 0) // config.routes_per_row).astype(ct.int64) * HALVES
        for n in range(ct.cdiv(N, WIDTH)):
            halves = tuple(read(source, first + h, n, N) for h in ct.static_iter(range(HALVES)))
            activated = halves[0] if activation is None else activate(halves, activation)
            if weighted is not None:
                store_rows(
                    weighted, slot, every, n, activated * weight if config.weighs else activated, N
                )
            if upstream is not None:
                own = read(upstream, slot, n, N)
                products += own * activated
                if source_gradient is not None:
                    write_gradients(n, gradients(halves, own * weight, activation))
        if bias is not None:
            for n in range(ct.cdiv(config.out_features, WIDTH)):
                column = indices(n * WIDTH, WIDTH)
                at = expert * config.out_features + column
                term = load_floats(bias, at, column < config.out_features)
                products += read(out_gradient, slot, n, config.out_features) * term[None, :]
    if route_weights_gradient is not None:
        total = ct.sum(products, axis=1).astype(route_weights_gradient.dtype)
        route_weights_gradient.get_raw_memory().store_offset(route, total, mask=live)
