"""Rounds a GEMM's rows to FP8, with scales that bring each group's largest value to 448."""

import cuda.tile as ct

from ...core.backend import LARGEST_GRID
from ...kernel import tile_kernel
from ...ops.plan import Named, Plan
from ..common import halves
from ..common.addressing import Int, hidden_zero, indices, load_rows, segments
from ..common.chaining import follow_previous, let_next_start, wait_for_previous
from ..common.configs import CONTIGUOUS, LEAST_COUNTED_ROWS, SORTED, UNPADDED
from ..common.sorting import BLOCK_TABLES, Sorting

FP8 = "float8_e4m3fn"
GROUP = 128
"""The elements of a row that share one scale, and the side of a block of weights that does."""
_INPUT_ROWS, _INPUT_GROUPS = 16, 2
_SPREAD_ROWS, _SCALED_SLOTS = 8, 1024
_FEW_GROUPS = 4
"""With no more in a row, the second GEMM is so short that it waits for each half's rounding."""
_LARGEST = 448.0
_LEAST_SCALE = 2.0**-126
"""That of a group of zeros. Its reciprocal is finite."""


def round_rows(
    plan: Plan, sorting: Sorting, x: Named, routes_per_row: int, skips_padding: bool
) -> tuple[Named, Named, int]:
    """The rows in FP8, their scales, and their `routes_per_row`."""
    height, k = plan.arrays[x].shape
    routes_per_row = 1 if routes_per_row == CONTIGUOUS else routes_per_row
    # From this height, tiles gain more from TMA than a sorted copy of the input costs.
    is_sorted = routes_per_row == SORTED or sorting.rows >= LEAST_COUNTED_ROWS
    rows = height
    height = sorting.slots if is_sorted else height
    (values, scales), (groups, together) = workspaces(plan, x, height, k), _groups(k)
    if is_sorted and routes_per_row > 1:
        # A block for each few rows, and then those for the padding.
        for_padding = -(-height // _SCALED_SLOTS) if skips_padding else sorting.blocks
        count = -(-rows // _SPREAD_ROWS) + for_padding
        grid = min(count, LARGEST_GRID), groups // together, -(-count // LARGEST_GRID)
        tables = *BLOCK_TABLES, Named("positions")
        constants = k, routes_per_row, sorting.rows, _SPREAD_ROWS, together, skips_padding
        plan.launch(quantize_and_spread, grid, x, values, scales, *tables, *constants)
        return values, scales, UNPADDED if skips_padding else SORTED
    count = -(-height // _INPUT_ROWS)
    grid = min(count, LARGEST_GRID), groups // together, -(-count // LARGEST_GRID)
    order = (*BLOCK_TABLES, k, routes_per_row, sorting.rows) if is_sorted else (None, None, k, 1, 1)
    plan.launch(quantize_rows, grid, x, values, scales, *order, _INPUT_ROWS, together)
    return values, scales, SORTED if is_sorted else routes_per_row


def round_half(plan: Plan, sorting: Sorting, x: Named, half: int) -> tuple[Named, Named, int]:
    """As `round_rows`, for one half of the blocks of sorted rows."""
    height, k = plan.arrays[x].shape
    (values, scales), (groups, together) = workspaces(plan, "halves", height, k), _groups(k)
    together = together if groups > _FEW_GROUPS else 1
    grid = halves.most_blocks(sorting.blocks, half), groups // together
    constants = k, sorting.rows, together
    plan.launch(quantize_half, grid, x, values, scales, *BLOCK_TABLES, half, *constants)
    return values, scales, SORTED


def workspaces(plan: Plan, name: str, height: int, k: int) -> tuple[Named, Named]:
    values = plan.workspace(f"{name}_in_fp8", FP8, height, k)
    # A multiple of 16, or the token count would show in the key.
    shape = -(-k // GROUP), -(-height // 16) * 16
    return values, plan.workspace(f"{name}_scales", "float32", *shape)


def _groups(k: int) -> tuple[int, int]:
    """Those of a row, and how many of them a block rounds."""
    groups = -(-k // GROUP)
    return groups, _INPUT_GROUPS if groups % _INPUT_GROUPS == 0 else 1


def in_eights(offsets: ct.Tile) -> ct.Tile:
    """The same offsets, which the compiler then takes for multiples of 8 and not of 16.

    A thread so has 8 FP8 elements, as it has 8 of a 16-bit tile, and none goes to another thread.
    """
    return offsets + hidden_zero() * 8


def scale_for(largest: ct.Tile) -> ct.Tile:
    return max(largest / _LARGEST, _LEAST_SCALE)


def rounded(groups: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ct.Tile]:
    """Each row in FP8, and its scale."""
    own = groups.astype(ct.float32)
    largest = ct.max(ct.abs(own), axis=1, keepdims=True)
    # Padding is zeros, and a division of zero takes the slow path.
    scale = scale_for(ct.where(largest == 0, _LARGEST, largest))
    return (own * (1 / scale)).astype(dtype), ct.where(largest == 0, _LEAST_SCALE, scale)


def _store(
    values: ct.Array,
    scales: ct.Array,
    row: ct.Tile,
    live: ct.Tile,
    group: int,
    group_in_fp8: tuple[ct.Tile, ct.Tile],
    K: int,
) -> None:
    offsets, mask = segments(row.astype(ct.int64), live, group, GROUP, K)
    values.get_raw_memory().store_offset(in_eights(offsets), group_in_fp8[0], mask=mask)
    at = ct.astype(group, ct.int64) * scales.shape[1] + row[:, None]
    scales.get_raw_memory().store_offset(at, group_in_fp8[1], mask=live[:, None])


def _copy_rounded(
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    source: ct.Tile,
    row: ct.Tile,
    live: ct.Tile,
    K: int,
    GROUPS: int,
) -> None:
    """This block's groups of some rows. Those that are not live become zeros."""
    exists, first = row < values.shape[0], ct.bid(1) * GROUPS
    groups = tuple(
        load_rows(x, source, live, first + i, GROUP, K) for i in ct.static_iter(range(GROUPS))
    )
    for i in ct.static_iter(range(GROUPS)):
        _store(values, scales, row, exists, first + i, rounded(groups[i], values.dtype), K)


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
    _copy_rounded(x, values, scales, source, row, live, K, GROUPS)


@tile_kernel(do_not_specialize=("slots", "owners", "half"), num_worker_warps=4)
def quantize_half(
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    half: int,
    K: Int,
    BLOCK_ROWS: Int,
    GROUPS: Int,
) -> None:
    """As `quantize_rows` for sorted rows. Its blocks are few, since they wait beside a GEMM's."""
    let_next_start()
    first, count = halves.span(ct.gather(owners, owners.shape[0] - 1), half)
    row = indices((first + ct.bid(0)) * BLOCK_ROWS, BLOCK_ROWS)
    live = ct.gather(slots, row, padding_value=-1) >= 0
    if ct.bid(0) < max(count, 1):
        wait_for_previous()
    if ct.bid(0) < count:
        _copy_rounded(x, values, scales, row, row, live, K, GROUPS)


@tile_kernel(do_not_specialize=("slots", "owners", "positions"), num_worker_warps=4)
def quantize_and_spread(
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    positions: ct.Array,
    K: Int,
    TOP_K: Int,
    BLOCK_ROWS: Int,
    ROWS: Int,
    GROUPS: Int,
    SKIPS_PADDING: ct.Constant[bool],
) -> None:
    """As `quantize_rows` into slot order, where each row is rounded once for all its routes.

    Padding that is skipped still gets scales, which a GEMM multiplies by zeros.
    """
    follow_previous()
    tile, first = ct.bid(2) * ct.num_blocks(0) + ct.bid(0), ct.bid(1) * GROUPS
    block = tile - ct.cdiv(x.shape[0], ROWS)
    if block < 0:
        row = indices(tile * ROWS, ROWS)
        live = row < x.shape[0]
        groups = tuple(
            rounded(load_rows(x, row, live, first + i, GROUP, K), values.dtype)
            for i in ct.static_iter(range(GROUPS))
        )
        places = tuple(ct.gather(positions, row * TOP_K + j) for j in ct.static_iter(range(TOP_K)))
        for j in ct.static_iter(range(TOP_K)):
            for i in ct.static_iter(range(GROUPS)):
                _store(values, scales, places[j], live, first + i, groups[i], K)
    elif SKIPS_PADDING:
        slot = indices(block * _SCALED_SLOTS, _SCALED_SLOTS)
        is_padding = ct.gather(slots, slot, mask=slot < values.shape[0]) < 0
        for i in ct.static_iter(range(GROUPS)):
            at = ct.astype(first + i, ct.int64) * scales.shape[1] + slot
            scales.get_raw_memory().store_offset(at, _LEAST_SCALE, mask=is_padding)
    elif block < ct.gather(owners, owners.shape[0] - 1):
        slot = indices(block * BLOCK_ROWS, BLOCK_ROWS)
        filled = ct.sum((ct.gather(slots, slot) >= 0).astype(ct.int32))
        zeros = rounded(ct.zeros((ROWS, GROUP), x.dtype), values.dtype)
        for step in range(filled // ROWS, BLOCK_ROWS // ROWS):
            rank = indices(step * ROWS, ROWS)
            for i in ct.static_iter(range(GROUPS)):
                _store(
                    values, scales, block * BLOCK_ROWS + rank, rank >= filled, first + i, zeros, K
                )
