"""A layer for the few routes of a decoding step, as two launches of matrix-vector products.

Tensor cores would multiply padding, in too few blocks to keep memory busy. Here a block has only
a few rows of weights, and its threads split K between them. The second launch adds a token's
routes up as well.
"""

from collections.abc import Callable
from typing import Any

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import divided, indices, load_floats
from ..common.chaining import follow_previous
from ..common.configs import VectorConfig, power_of_two
from ..formats import Format
from ..formats.loading import VectorRows
from .activations import activate
from .row_sums import plain_sums, sums_by_runs

_VARYING = ("scales", "bias", "owners", "positions")


def _expert_of(route: Any, owners: ct.Array, positions: ct.Array, config: VectorConfig) -> Any:
    slot = ct.gather(positions, route, check_bounds=False)
    return ct.gather(owners, divided(slot, config.block_rows)[0], check_bounds=False)


def _products(
    x: ct.Array,
    at: VectorRows,
    rows_of: Callable[[ct.Tile], VectorRows],
    bias: ct.Array | None,
    format: Format,
    wait: Callable[[], None],
) -> ct.Tile:
    """For each lane, a row of `x` times a row of an expert. `x` is ready after the `wait`."""
    if format.bits == 16:
        wait()
        sums = plain_sums(x, at)
    else:
        firsts = indices(0, at.row.shape[0] // at.config.parts) * at.config.parts
        sums = sums_by_runs(x, rows_of(firsts).readable(), format, wait)
    result = format.scaled_sums(at.readable(), sums)
    if bias is not None:
        result += load_floats(bias, at.expert * at.weights.shape[1] + at.row, at.live)
    return ct.where(at.live, result, 0.0)


@tile_kernel(do_not_specialize=_VARYING)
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
    N, ROWS, activation = config.n, config.rows, config.activation
    HALVES = 2 if activation.gated else 1
    # Routes vary fastest, so those of one expert share its weights in L2.
    group, route = divided(ct.bid(0), positions.shape[0])
    first, token = group * ROWS, divided(route, config.top_k)[0]
    follow_previous()
    expert = _expert_of(route, owners, positions, config)

    def rows_of(lane: ct.Tile) -> VectorRows:
        half, column = lane // ROWS, first + lane % ROWS
        row = column * 2 + half if activation.interleaved else column + half * N
        live = ct.broadcast_to(expert < weights.shape[0], lane.shape)
        return VectorRows(weights, scales, expert, row, token, live, config)

    lane = indices(0, HALVES * ROWS)
    result = _products(x, rows_of(lane), rows_of, bias, format, lambda: None)
    if preactivations is not None:
        at = (route * HALVES + lane // ROWS) * N + first + lane % ROWS
        preactivations.get_raw_memory().store_offset(at, result.astype(out.dtype))
    halves = tuple(ct.extract(result, (h,), (ROWS,)) for h in ct.static_iter(range(HALVES)))
    activated = activate(halves, activation)
    out.get_raw_memory().store_offset(route * N + indices(first, ROWS), activated.astype(out.dtype))


@tile_kernel(do_not_specialize=(*_VARYING, "route_weights", "out"))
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
    group, token = divided(ct.bid(0), out.shape[0])
    first = group * ROWS

    def rows_of(lane: ct.Tile) -> VectorRows:
        route, row = token * TOP_K + min(lane // ROWS, TOP_K - 1), first + lane % ROWS
        expert = _expert_of(route, owners, positions, config)
        live = (expert < weights.shape[0]) & (lane < TOP_K * ROWS) & (row < N)
        return VectorRows(weights, scales, expert, row, route[:, None], live, config)

    at = rows_of(indices(0, CHOICES * ROWS))
    weight = load_floats(route_weights, at.x_row.reshape((-1,)), at.live)
    rows = _products(x, at, rows_of, bias, format, follow_previous)  # which writes only `x`
    rows = rows.astype(out.dtype).astype(ct.float32)
    total = ct.sum((rows * weight).reshape((CHOICES, ROWS)), axis=0).astype(out.dtype)
    column = indices(first, ROWS)
    out.get_raw_memory().store_offset(token * N + column, total, mask=column < N)
