"""A layer for the few routes of a decoding step, as two launches of matrix-vector products.

Tensor cores would multiply padding, in too few blocks to keep memory busy. Here a block has only
a few rows of weights, and its threads split K between them. The second launch adds a token's
routes up as well, unless the weights are packed.
"""

from typing import Any

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import indices, load_floats
from ..common.chaining import follow_previous
from ..common.configs import VectorConfig, power_of_two
from ..formats import Format
from ..formats.loading import VectorRows
from .activations import activate

_MOST_UNROLLED, _MOST_UNROLLED_PACKED = 12, 2
_VARYING = ("scales", "bias", "owners", "positions")


def _expert_of(route: Any, owners: ct.Array, positions: ct.Array, config: VectorConfig) -> Any:
    slot = ct.gather(positions, route, check_bounds=False)
    return ct.gather(owners, slot // config.block_rows, check_bounds=False)


def _products(
    x: ct.Array, x_rows: Any, at: VectorRows, bias: ct.Array | None, format: Format
) -> ct.Tile:
    """For each lane, a row of `x` times a row of an expert."""
    K, DEPTH, LANES, live = at.config.k, at.config.depth, at.row.shape[0], at.live

    def add_step(total: ct.Tile, k: int, is_whole: bool) -> ct.Tile:
        column = indices(k * DEPTH, DEPTH)[None, :]
        own = load_floats(x, x_rows * K + column, None if is_whole else column < K)
        return format.add_row_products(at, k, is_whole, own, total)

    total = ct.zeros((LANES, DEPTH // format.weights_per_sum), ct.float32)
    most_unrolled = _MOST_UNROLLED if format.weights_per_sum == 1 else _MOST_UNROLLED_PACKED
    if most_unrolled >= K // DEPTH:
        for k in ct.static_iter(range(K // DEPTH)):
            total = add_step(total, k, True)
    else:
        for k in range(K // DEPTH):
            total = add_step(total, k, True)
    if K % DEPTH != 0:
        total = add_step(total, K // DEPTH, False)
    result = format.scaled_sums(at, ct.sum(total, axis=1))
    if bias is not None:
        result += load_floats(bias, at.expert * at.weights.shape[1] + at.row, live)
    return ct.where(live, result, 0.0)


@tile_kernel(do_not_specialize=_VARYING, num_worker_warps=4)
def project_and_activate(
    x: ct.Array,
    weights: ct.Array,
    scales: tuple[ct.Array, ...],
    bias: ct.Array | None,
    owners: ct.Array,
    positions: ct.Array,
    out: ct.Array,
    preactivations: ct.Array | None,
    format: ct.Constant[Format],
    config: ct.Constant[VectorConfig],
) -> None:
    """Both outputs have a row for each route."""
    follow_previous()
    N, ROWS, activation = config.n, config.rows, config.activation
    HALVES = 2 if activation is not None and activation.gated else 1
    # Routes vary fastest, so those of one expert share its weights in L2.
    route, first = ct.bid(0) % positions.shape[0], ct.bid(0) // positions.shape[0] * ROWS
    expert, lane = _expert_of(route, owners, positions, config), indices(0, HALVES * ROWS)
    half, column = lane // ROWS, first + lane % ROWS
    if activation is not None and activation.interleaved:
        first_row, row = first * 2 + half, column * 2 + half
    else:
        first_row, row = first + half * N, column + half * N
    live = ct.broadcast_to(expert < weights.shape[0], lane.shape)
    token = route // config.top_k
    own = VectorRows(weights, scales, expert, first_row, row, live, config)
    result = _products(x, token, own, bias, format)
    if preactivations is not None:
        at = (route * HALVES + half) * N + column
        preactivations.get_raw_memory().store_offset(at, result.astype(out.dtype))
    halves = tuple(ct.extract(result, (h,), (ROWS,)) for h in ct.static_iter(range(HALVES)))
    activated = result if activation is None else activate(halves, activation)
    out.get_raw_memory().store_offset(route * N + indices(first, ROWS), activated.astype(out.dtype))


@tile_kernel(do_not_specialize=(*_VARYING, "route_weights", "out"), num_worker_warps=4)
def project_and_sum(
    x: ct.Array,
    weights: ct.Array,
    scales: tuple[ct.Array, ...],
    bias: ct.Array | None,
    owners: ct.Array,
    positions: ct.Array,
    route_weights: ct.Array,
    out: ct.Array,
    format: ct.Constant[Format],
    config: ct.Constant[VectorConfig],
) -> None:
    """`x` has a row for each route, and `out` one for each token."""
    N, ROWS, TOP_K = config.n, config.rows, config.top_k
    CHOICES = ct.static_eval(power_of_two(TOP_K))
    token, first = ct.bid(0) % out.shape[0], ct.bid(0) // out.shape[0] * ROWS
    lane = indices(0, CHOICES * ROWS)
    route, row = token * TOP_K + min(lane // ROWS, TOP_K - 1), first + lane % ROWS
    expert = _expert_of(route, owners, positions, config)
    live = (expert < weights.shape[0]) & (lane < TOP_K * ROWS) & (row < N)
    weight = load_floats(route_weights, route, live)
    follow_previous()  # which writes only `x`
    first_row = ct.broadcast_to(first, lane.shape)
    own = VectorRows(weights, scales, expert, first_row, row, live, config)
    rows = _products(x, route[:, None], own, bias, format)
    rows = rows.astype(out.dtype).astype(ct.float32)
    total = ct.sum((rows * weight).reshape((CHOICES, ROWS)), axis=0).astype(out.dtype)
    column = indices(first, ROWS)
    out.get_raw_memory().store_offset(token * N + column, total, mask=column < N)
