"""The copies that a GEMM of 4-bit weights may need first: of its rows, scales or weights."""

import math
from typing import Any

import cuda.tile as ct

from ...arrays.dtypes import ITEMSIZES
from ...kernel import tile_kernel
from ...ops.plan import Named, Plan, Spec, tall_grid
from ..common import planes
from ..common.addressing import Int, indices, load_rows, row_group, store_rows, viewed
from ..common.chaining import follow_previous, let_next_start, wait_for_previous
from ..common.configs import FULL_ROWS, power_of_two
from ..common.planes import LONGEST_PERIOD

ORDERED_ROWS = 16
_PADDED_TILE, _WIDEST_PIECE = 4096, 8
"""The scales that a block copies, and the most bytes that a thread reads at once."""


@tile_kernel(do_not_specialize=("slots", "owners"), num_worker_warps=4)
def order_in_planes(
    x: ct.Array,
    out: ct.Array,
    slots: ct.Array | None,
    owners: ct.Array | None,
    ROUTES_PER_ROW: Int,
    K: Int,
    PERIOD: Int,
) -> None:
    """With `slots`, the results are in slot order, with zeros for the padding of used blocks."""
    follow_previous()
    row = indices(row_group() * ORDERED_ROWS, ORDERED_ROWS)
    source, live = row, row < x.shape[0]
    if slots is not None and owners is not None:
        route = ct.gather(slots, row, padding_value=-1)
        if row_group() // (FULL_ROWS // ORDERED_ROWS) >= ct.gather(owners, owners.shape[0] - 1):
            return
        source, live = max(route, 0) // ROUTES_PER_ROW, route >= 0
    values = planes.in_planes(load_rows(x, source, live, ct.bid(0), LONGEST_PERIOD, K), PERIOD)
    store_rows(out, row, row < out.shape[0], ct.bid(0), values, planes.padded(K))


def launch_padding(plan: Plan, blocks: int, scales: Named, out: Named) -> None:
    """The copy is bound by its number of loads, so it sees the scales in the widest pieces."""
    given, padded = plan.arrays[scales], plan.arrays[out].shape[-1]
    (experts, *rows, groups), itemsize = given.shape, ITEMSIZES[given.dtype]
    piece = math.gcd(groups * itemsize, given.alignment, _WIDEST_PIECE)
    pieces = groups * itemsize // piece
    plan.array(scales, Spec((experts, *rows, pieces), f"uint{8 * piece}", given.alignment))
    height, width = math.prod(rows), min(power_of_two(padded), _PADDED_TILE)
    grid = tall_grid(-(-height // (_PADDED_TILE // width)) * -(-padded // width), blocks, 1)
    constants = height, pieces, piece // itemsize, padded, width, _PADDED_TILE
    plan.launch(pad_scales, grid, scales, out, Named("owners"), *constants)


@tile_kernel(do_not_specialize="owners", num_worker_warps=4)
def pad_scales(
    scales: ct.Array,
    out: ct.Array,
    owners: ct.Array,
    HEIGHT: Int,
    PIECES: Int,
    PER_PIECE: Int,
    PADDED: Int,
    WIDTH: Int,
    TILE: Int,
) -> None:
    """Copies those of the experts in use. `out` is by expert, or if it is too short by block."""
    # It needs nothing from the kernel ahead of it, and need only not end before it.
    block, ROWS, across = row_group(), TILE // WIDTH, ct.cdiv(PADDED, WIDTH)
    expert = ct.gather(owners, block, mask=block < owners.shape[0] - 1, padding_value=-1)
    is_by_block = out.shape[0] < scales.shape[0]
    is_first = is_by_block | (ct.gather(owners, block - 1, padding_value=-1) != expert)
    is_used = (expert >= 0) & (expert < scales.shape[0])
    if is_used & is_first:
        row, column = indices(ct.bid(0) // across * ROWS, ROWS), ct.bid(0) % across
        source = expert.astype(ct.int64) * HEIGHT + row
        target = ct.where(is_by_block, block, expert).astype(ct.int64) * HEIGHT + row
        pieces = load_rows(scales, source, row < HEIGHT, column, WIDTH // PER_PIECE, PIECES)
        values = viewed(pieces, out.dtype)
        store_rows(out, target, row < HEIGHT, column, values, PADDED)
    if (ct.bid(0) == 0) & (block == 0):
        let_next_start()
        wait_for_previous()


@tile_kernel(do_not_specialize=("scales", "first"), num_worker_warps=4)
def unpack_tiles(
    values: ct.Array,
    scales: tuple[ct.Array, ...],
    out: ct.Array,
    first: int,
    format: ct.Constant[Any],
    ROWS: Int,
    COLUMNS: Int,
) -> None:
    """`out` begins with expert `first`."""
    across, expert = ct.cdiv(format.k, COLUMNS), ct.bid(1)
    index = ct.bid(0) // across, ct.bid(0) % across
    own = format.dequantized(values, scales, first + expert, index, (ROWS, COLUMNS))
    ct.store(out, (expert, *index), own.astype(out.dtype)[None, :, :], allow_tma=False)
