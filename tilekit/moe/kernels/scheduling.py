"""Which tiles each block of a grouped GEMM computes, and when it waits for the kernel ahead.

One warp of a block loads ahead for the others. In a kernel that waits, or lets the next one start,
tileiras keeps that warp from reading the tables, so it cannot load ahead into another block of
slots. So a persistent loop that is chained, or comes after halves, takes a strip: some tiles of one
block of slots. The loops over plain and tall blocks do stall, but strips are mostly slower there.
"""

from collections.abc import Callable
from typing import Any

import cuda.tile as ct

from ..common import halves
from ..common.addressing import divided
from ..common.chaining import follow_previous, wait_for_previous
from ..common.configs import (
    AFTER_HALVES,
    EVERY_BLOCK,
    LEAST_COUNTED_ROWS,
    ONE_HALF,
    PLAIN_BLOCKS,
    SORTED,
    TALL_BLOCKS,
    GemmConfig,
    Tiles,
)

Places = tuple[int, int | None]
"""Which of the tiles of a block of slots is meant. A strip has its end too."""


def start(half: int | None, config: GemmConfig, tiles: Tiles) -> None:
    """The tables may be read after this."""
    is_free_to_wait = tiles.chained or not tiles.persistent
    if config.share == TALL_BLOCKS:
        # This launch runs beside that of the plain blocks. It need only not end before it.
        if ct.bid(0) == ct.num_blocks(0) - 1:
            wait_for_previous()
    elif config.share == ONE_HALF:
        halves.follow_previous_if(half == 0)
    elif config.share == PLAIN_BLOCKS or (config.share == EVERY_BLOCK and is_free_to_wait):
        follow_previous()


def takes_strips(config: GemmConfig, tiles: Tiles) -> bool:
    """The grid then needs at least a block for each block of slots."""
    return tiles.persistent and (tiles.chained or config.share == AFTER_HALVES)


def leaves_inactive(config: GemmConfig, tiles: Tiles, window: ct.Array | None) -> bool:
    """Whether `for_each_tile` leaves out the inactive blocks, which then need their zeros."""
    is_whole = config.share == EVERY_BLOCK and window is None and config.pieces == 1
    is_in_order = config.contiguous_out or (config.sorted_out and config.rows >= LEAST_COUNTED_ROWS)
    loops = tiles.persistent and not tiles.chained
    return tiles.active_only and loops and is_whole and is_in_order and config.activation is None


def inactive_blocks(owners: ct.Array) -> tuple[int, int]:
    """The first of them, and their number."""
    count = -1 - ct.gather(owners, owners.shape[0] - 2, check_bounds=False)
    return ct.gather(owners, owners.shape[0] - 1, check_bounds=False) - count, count


def for_each_tile(
    compute: Callable[[int, Places], None],
    ACROSS: int,
    owners: ct.Array,
    queue: ct.Array | None,
    window: ct.Array | None,
    half: int | None,
    config: GemmConfig,
    tiles: Tiles,
) -> None:
    """`compute` takes a block of slots, and some of that block's `ACROSS` tiles."""
    TOGETHER, is_queued = tiles.group, config.share == PLAIN_BLOCKS or config.share == TALL_BLOCKS

    first = 0
    if is_queued:
        used = ct.gather(queue, 0 if config.share == PLAIN_BLOCKS else 1, check_bounds=False)
    elif window is not None:
        first, used = tuple(
            ct.gather(window, i, check_bounds=False) for i in ct.static_iter(range(2))
        )
    elif leaves_inactive(config, tiles, window):
        used = inactive_blocks(owners)[0]
    else:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
    if config.share == ONE_HALF:
        first, used = halves.span(used, half)
    IN_STRIPS = takes_strips(config, tiles)
    length, across = 1, ACROSS
    if IN_STRIPS:
        most_strips = divided(ct.num_blocks(0), max(used, 1))[0]
        length = divided(ACROSS - 1, most_strips)[0] + 1
        across = divided(ACROSS - 1, length)[0] + 1

    def visit(job: int, first_block: int, blocks: int) -> None:
        """A job is a tile or a strip, and a block of slots has `across` of them."""
        # Several blocks go through the columns together, to share weights in L2.
        group, within = divided(job, TOGETHER * across)
        top = group * TOGETHER
        column, row = divided(within, 1 if TOGETHER == 1 else min(blocks - top, TOGETHER))
        m, place = top + row, column * length
        if is_queued:
            entry = 2 + m if config.share == PLAIN_BLOCKS else queue.shape[0] - 1 - m
            m = ct.gather(queue, entry, check_bounds=False)
        compute(first_block + m, (place, min(place + length, ACROSS) if IN_STRIPS else None))

    loops = tiles.persistent and not IN_STRIPS
    if config.share == AFTER_HALVES:
        _half_by_half(visit, across, used)
    elif loops and config.routes_per_row <= SORTED and config.sorted_out and not tiles.separate:
        for tile in range(ct.bid(0), used * across, ct.num_blocks(0)):
            visit(tile, first, used)
    elif loops:
        # tileiras merges nested `for` loops, and with a gather or a scatter inside it then spills.
        tile = ct.bid(0)
        while tile < used * across:
            visit(tile, first, used)
            tile += ct.num_blocks(0)
    elif config.share == EVERY_BLOCK and window is None and not (tiles.bounded or IN_STRIPS):
        visit(ct.bid(0), 0, divided(ct.num_blocks(0), across)[0])
    elif ct.bid(0) < used * across:
        visit(ct.bid(0), first, used)


def for_each_place(function: Callable[..., None], places: Places, *args: Any) -> None:
    place, end = places
    if end is None:
        function(place, *args)
    else:
        while place < end:
            function(place, *args)
            place += 1


def _half_by_half(visit: Callable[[int, int, int], None], across: int, used: int) -> None:
    job, in_first_half = ct.bid(0), halves.most_blocks(used, 0) * across
    is_used, half = job < used * across, ct.astype(job >= in_first_half, ct.int32)
    halves.follow_previous_if(is_used & (half == 1))
    if is_used:
        visit(job - half * in_first_half, *halves.span(used, half))
