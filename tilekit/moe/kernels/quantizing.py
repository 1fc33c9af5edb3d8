"""Rounds rows and weights to FP8, with scales that bring each group's largest value to 448."""

import cuda.tile as ct

from ...kernel import tile_kernel
from ..configs import GROUP, SORTED
from .addressing import ZERO, Int, in_eights, indices, load_rows, segments
from .chaining import follow_previous

_LARGEST = 448.0
_LEAST_SCALE = 2.0**-126
"""That of a group of zeros. Its reciprocal is finite."""


def _scale_for(largest: ct.Tile) -> ct.Tile:
    return max(largest / _LARGEST, _LEAST_SCALE)


@tile_kernel(do_not_specialize=("slots", "owners"), num_worker_warps=4)
def quantize_rows(
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    slots: ct.Array | None,
    owners: ct.Array | None,
    K: Int,
    ROUTES_PER_ROW: Int,
    BLOCK_ROWS: Int,
    ROWS: Int,
    GROUPS: Int,
) -> None:
    """`scales[group, row]` belongs to 128 of a row's values.

    With `slots`, the results are in slot order, and the padding of the blocks in use is zeros.
    """
    follow_previous()
    # Blocks that run together have the same columns, so each of `x`'s is read from memory once.
    tile = ct.bid(2) * ct.num_blocks(0) + ct.bid(0)
    row = indices(tile * ROWS, ROWS)
    source, live = row, row < values.shape[0]
    if slots is not None:
        route = ct.gather(slots, row, padding_value=-1)
        if tile // (BLOCK_ROWS // ROWS) >= ct.gather(owners, owners.shape[0] - 1):
            return
        live = route >= 0
        if ROUTES_PER_ROW != SORTED:
            source = max(route, 0) // ROUTES_PER_ROW
    exists, first = row < values.shape[0], ct.bid(1) * GROUPS
    groups = tuple(
        load_rows(x, source, live, first + i, GROUP, K) for i in ct.static_iter(range(GROUPS))
    )
    for i in ct.static_iter(range(GROUPS)):
        own = groups[i].astype(ct.float32)
        scale = _scale_for(ct.max(ct.abs(own), axis=1, keepdims=True))
        offsets, mask = segments(row.astype(ct.int64), exists, first + i, GROUP, K)
        rounded = (own * (1 / scale)).astype(values.dtype)
        values.get_raw_memory().store_offset(in_eights(offsets), rounded, mask=mask)
        at = (first + i).astype(ct.int64) * scales.shape[1] + row[:, None]
        scales.get_raw_memory().store_offset(at, scale, mask=exists[:, None])


@tile_kernel(do_not_specialize="scales")
def quantize_weights(
    weights: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    TRANSPOSED: ct.Constant[bool],
    ROWS: Int,
    RANK: Int,
) -> None:
    """A block has the weights of one scale, or with a scale for each row `ROWS` rows."""
    expert, (_, n, k) = ct.bid(1), values.shape
    top, left, down, across = 0, 0, ct.cdiv(n, ROWS), ct.cdiv(k, GROUP)
    if RANK == 3:
        top, left = ct.bid(0) // across * (GROUP // ROWS), ct.bid(0) % across
        down, across = min(GROUP // ROWS, down - top), 1
    elif RANK == 2:
        top, down = ct.bid(0), 1

    def index(step: int) -> tuple[int, int, int]:
        return expert, top + step // across, left + step % across

    def load(step: int) -> ct.Tile:
        order = (0, 2, 1) if TRANSPOSED else "C"
        own = ct.load(weights, index(step), (1, ROWS, GROUP), order=order, padding_mode=ZERO)
        return own.astype(ct.float32)

    largest = ct.zeros((1, ROWS, GROUP), ct.float32)
    for step in range(down * across):
        largest = max(largest, ct.abs(load(step)))
    if RANK == 2:
        scale = _scale_for(ct.max(largest, axis=2, keepdims=True))
        ct.store(scales, (expert, top), scale.reshape((1, ROWS)))
    else:
        scale = _scale_for(ct.max(largest))
        at = expert * ct.num_blocks(0) + ct.bid(0)
        scales.get_raw_memory().store_offset(at, scale)
    for step in range(down * across):
        ct.store(values, index(step), (load(step) / scale).astype(values.dtype))
