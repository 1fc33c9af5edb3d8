"""Which tiles each block of a grouped GEMM computes, and when it waits for the kernel ahead."""

from collections.abc import Callable

import cuda.tile as ct

from ..common import halves
from ..common.chaining import follow_previous, wait_for_previous
from ..common.configs import (
    AFTER_HALVES,
    EVERY_BLOCK,
    ONE_HALF,
    PLAIN_BLOCKS,
    SORTED,
    TALL_BLOCKS,
    GemmConfig,
    Tiles,
)


def start(half: int | None, config: GemmConfig, tiles: Tiles) -> None:
    """The tables may be read after this."""
    if config.share == TALL_BLOCKS:
        # This launch runs beside that of the plain blocks. It need only not end before it.
        if ct.bid(0) == ct.num_blocks(0) - 1:
            wait_for_previous()
    elif config.share == ONE_HALF:
        halves.follow_previous_if(half == 0)
    elif config.share == PLAIN_BLOCKS or (config.share == EVERY_BLOCK and tiles.chained):
        follow_previous()


def for_each_tile(
    compute: Callable[[int, int], None],
    ACROSS: int,
    owners: ct.Array,
    queue: ct.Array | None,
    window: ct.Array | None,
    half: int | None,
    config: GemmConfig,
    tiles: Tiles,
) -> None:
    """`compute` takes a block of slots, and which of that block's `ACROSS` tiles is meant."""
    TOGETHER, is_queued = tiles.group, config.share == PLAIN_BLOCKS or config.share == TALL_BLOCKS

    def visit(tile: int, first_block: int, blocks: int) -> None:
        # Several blocks go through the columns together, to share weights in L2.
        top, within = tile // (TOGETHER * ACROSS) * TOGETHER, tile % (TOGETHER * ACROSS)
        height = 1 if TOGETHER == 1 else min(blocks - top, TOGETHER)
        m = top + within % height
        if is_queued:
            place = 2 + m if config.share == PLAIN_BLOCKS else queue.shape[0] - 1 - m
            m = ct.gather(queue, place, check_bounds=False)
        compute(first_block + m, within // height)

    first = 0
    if is_queued:
        used = ct.gather(queue, 0 if config.share == PLAIN_BLOCKS else 1, check_bounds=False)
    elif window is not None:
        first, used = tuple(
            ct.gather(window, i, check_bounds=False) for i in ct.static_iter(range(2))
        )
    else:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
    if config.share == ONE_HALF:
        first, used = halves.span(used, half)

    if config.share == AFTER_HALVES:
        _half_by_half(visit, ACROSS, used, tiles)
    elif (
        tiles.persistent
        and config.routes_per_row <= SORTED
        and config.sorted_out
        and not tiles.separate
    ):
        for tile in range(ct.bid(0), used * ACROSS, ct.num_blocks(0)):
            visit(tile, first, used)
    elif tiles.persistent:
        # tileiras merges nested `for` loops, and with a gather or a scatter inside it then spills.
        tile = ct.bid(0)
        while tile < used * ACROSS:
            visit(tile, first, used)
            tile += ct.num_blocks(0)
    elif config.share == EVERY_BLOCK and window is None and not tiles.bounded:
        visit(ct.bid(0), 0, ct.num_blocks(0) // ACROSS)
    elif ct.bid(0) < used * ACROSS:
        visit(ct.bid(0), first, used)


def _half_by_half(
    visit: Callable[[int, int, int], None], ACROSS: int, used: int, tiles: Tiles
) -> None:
    """A persistent block has consecutive tiles, so that most need only one half."""
    each = ct.cdiv(used * ACROSS, ct.num_blocks(0)) if tiles.persistent else 1
    tile, in_first_half = ct.bid(0) * each, halves.most_blocks(used, 0) * ACROSS
    end = min(tile + each, used * ACROSS)
    halves.follow_previous_if((tile < end) & (end > in_first_half))

    def visit_in_its_half(own: int) -> None:
        half = ct.astype(own >= in_first_half, ct.int32)
        visit(own - half * in_first_half, *halves.span(used, half))

    if tiles.persistent:
        while tile < end:
            visit_in_its_half(tile)
            tile += 1
    elif tile < end:
        visit_in_its_half(tile)
