"""A stable counting sort of routes by expert, with each expert's run padded to whole blocks.

    slots[s]       the route in slot s, or a negative number for padding. From LEAST_COUNTED_ROWS,
                   padding in a block's last slot is minus the block's number of padding slots
    owners[b]      the expert of block b; `experts` for inactive routes, which come last; negative
                   if the block is unused. The last entry is the number of blocks in use. From
                   LEAST_COUNTED_ROWS, the one before it is -1 less the number of inactive blocks
    positions[r]   the slot of route r
    queue          the numbers of plain and of tall blocks, then the plain ones, and from the end
                   the tall ones. A block is tall if its expert ends a few slots into the next
    window         some experts' first block, their number of blocks, the first of them, and the end

A route's rank is the number of earlier routes of its chunk in its bucket.
A table may be longer than it needs to be, and is filled with -1.
No step uses atomics, so the order never varies.
"""

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import ZERO, Int
from ..common.chaining import follow_previous
from ..common.configs import LEAST_COUNTED_ROWS, TALL_ROWS
from .parameter_gradients import list_run

CHUNK, CUT_BLOCKS = 128, 8
SCAN_ROWS, SCAN_COLUMNS = 256, 8
_TALL_SHARE = 5
_FILL = 1024
_VARYING = ("ids", "slots", "owners", "positions", "queue", "routes", "experts")


def _buckets(ids: ct.Array, routes: int, experts: int, size: int) -> tuple[ct.Tile, ct.Tile]:
    """This block's routes, and the bucket of each: its expert, `experts`, or -1 past the end."""
    route = ct.bid(0) * size + ct.arange(size, dtype=ct.int32)
    wide = ids.get_raw_memory().load_offset(route, mask=route < routes).astype(ct.int64)
    bucket = ct.where((wide >= 0) & (wide < experts), wide.astype(ct.int32), experts)
    # After a reduction, tileiras no longer has each thread load every id that it compares with.
    return route, ct.max(ct.where(route < routes, bucket, -1)[:, None], axis=1)


def _count(pairs: ct.Tile) -> ct.Tile:
    return ct.sum(pairs.astype(ct.int32), axis=1)


def _same(bucket: ct.Tile) -> ct.Tile:
    return bucket[:, None] == bucket[None, :]


def _earlier(size: int) -> ct.Tile:
    lane = ct.arange(size, dtype=ct.int32)
    return lane[:, None] > lane[None, :]


def _clear(array: ct.Array) -> None:
    for tile in range(ct.bid(0), ct.cdiv(array.shape[0], _FILL), ct.num_blocks(0)):
        ct.store(array, (tile,), ct.full((_FILL,), -1, ct.int32))


def _place(
    slots: ct.Array,
    owners: ct.Array,
    positions: ct.Array,
    route: ct.Tile,
    bucket: ct.Tile,
    slot: ct.Tile,
    ROWS: int,
) -> None:
    ct.scatter(positions, route, slot)
    ct.scatter(slots, slot, route, mask=bucket >= 0)
    ct.scatter(owners, slot // ROWS, bucket, mask=(bucket >= 0) & (slot % ROWS == 0))


def _count_padding(slots: ct.Array, end: ct.Tile, is_end: ct.Tile, ROWS: int) -> None:
    """A bucket's routes stop before the slot `end`."""
    padding = -end % ROWS
    ct.scatter(slots, end + padding - 1, -padding, mask=is_end & (padding > 0))


def _count_blocks(owners: ct.Array, blocks: ct.Tile, is_inactive: ct.Tile, ROWS: int) -> None:
    ct.scatter(owners, owners.shape[0] - 1, ct.sum(blocks))
    if ROWS >= LEAST_COUNTED_ROWS:
        ct.scatter(owners, owners.shape[0] - 2, -1 - ct.sum(ct.where(is_inactive, blocks, 0)))


@tile_kernel(do_not_specialize=_VARYING, num_worker_warps=4)
def route_one_chunk(
    ids: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    positions: ct.Array,
    queue: ct.Array,
    routes: int,
    experts: int,
    ROWS: Int,
    SIZE: Int,
) -> None:
    """The whole sort in one block, for the few routes of a decoding step."""
    follow_previous()
    route, bucket = _buckets(ids, routes, experts, SIZE)
    # One block can clear each at once: so few routes never have more than 16 slots each.
    ct.scatter(slots, ct.arange(SIZE * 16, dtype=ct.int32), -1)
    ct.scatter(owners, ct.arange(SIZE * 2, dtype=ct.int32), -1)
    ct.scatter(queue, ct.arange(SIZE * 2, dtype=ct.int32), -1)
    rank = _count(_same(bucket) & _earlier(SIZE))
    opens_block = (bucket >= 0) & (rank % ROWS == 0)
    opener = ct.where(opens_block, bucket, experts + 1)
    slot = _count(opener[None, :] < bucket[:, None]) * ROWS + rank
    _place(slots, owners, positions, route, bucket, slot, ROWS)
    _count_blocks(owners, opens_block.astype(ct.int32), bucket == experts, ROWS)
    if ROWS >= LEAST_COUNTED_ROWS:
        _count_padding(slots, slot + 1, (bucket >= 0) & (rank + 1 == _count(_same(bucket))), ROWS)


@tile_kernel(do_not_specialize=_VARYING, num_worker_warps=4)
def count_routes(
    ids: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    positions: ct.Array,
    counts: ct.Array,
    routes: int,
    experts: int,
    BUCKETS: Int,
    queue: ct.Array,
) -> None:
    """Counts each chunk's routes by bucket, and leaves their ranks in `positions`."""
    follow_previous()
    route, bucket = _buckets(ids, routes, experts, CHUNK)
    _clear(slots)
    _clear(owners)
    _clear(queue)
    ct.store(counts, (ct.bid(0), 0), ct.zeros((1, BUCKETS), ct.int32), allow_tma=False)
    # One reduction gives both: the rank in the low half, the bucket's total in the high one.
    both = ct.sum(ct.where(_same(bucket), _earlier(CHUNK) + (1 << 16), 0), axis=1)
    rank, total = both & 0xFFFF, both >> 16
    ct.scatter(positions, route, rank)
    ct.scatter(counts, (ct.bid(0), bucket), total, mask=rank == 0)


@tile_kernel
def scan_counts(counts: ct.Array) -> None:
    """Turns each count into the sum over earlier chunks. The last row receives the totals."""
    follow_previous()
    column, chunks = ct.bid(0), counts.shape[0] - 1
    total = ct.zeros((1, SCAN_COLUMNS), ct.int32)
    for tile in range(ct.cdiv(chunks + 1, SCAN_ROWS)):
        row = tile * SCAN_ROWS + ct.arange(SCAN_ROWS, dtype=ct.int32)
        own = ct.load(counts, (tile, column), (SCAN_ROWS, SCAN_COLUMNS), allow_tma=False)
        own = ct.where(row[:, None] < chunks, own, 0)
        ct.store(counts, (tile, column), total + ct.cumsum(own, 0) - own, allow_tma=False)
        total += ct.sum(own, axis=0, keepdims=True)


def _enqueue(queue: ct.Array, totals: ct.Tile, first: ct.Tile, blocks: ct.Tile, ROWS: int) -> None:
    """Chunk `c` lists each bucket's block `c`. No bucket has more blocks than there are chunks."""
    chunk = ct.bid(0)
    tall = ((blocks > 1) & (totals - (blocks - 2) * ROWS <= TALL_ROWS)).astype(ct.int32)
    # A few tall blocks save less than it costs to read their weights with nothing else to do.
    tall = ct.where(ct.sum(tall) * _TALL_SHARE >= ct.sum(blocks), tall, 0)
    tall_before, plain = ct.cumsum(tall, 1) - tall, blocks - 2 * tall
    ct.scatter(queue, 2 + first - 2 * tall_before + chunk, first + chunk, mask=chunk < plain)
    if chunk == 0:
        ct.scatter(queue, queue.shape[0] - 1 - tall_before, first + plain, mask=tall == 1)
        ct.scatter(queue, 0, ct.sum(plain))
        ct.scatter(queue, 1, ct.sum(tall))


@tile_kernel(do_not_specialize=_VARYING)
def place_routes(
    ids: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    positions: ct.Array,
    counts: ct.Array,
    routes: int,
    experts: int,
    BUCKETS: Int,
    first_slots: ct.Array,
    queue: ct.Array | None,
    ROWS: Int,
    UNSCANNED: Int,
) -> None:
    """Unless `UNSCANNED` is 0, it adds the counts up itself, for at most so many chunks."""
    route, bucket = _buckets(ids, routes, experts, CHUNK)
    follow_previous()  # which leaves `ids` alone
    chunk, rank = ct.bid(0), ct.gather(positions, route)
    if UNSCANNED:
        every = ct.load(counts, (0, 0), (UNSCANNED, BUCKETS), padding_mode=ZERO, allow_tma=False)
        is_earlier = ct.arange(UNSCANNED, dtype=ct.int32)[:, None] < chunk
        # One reduction gives both: earlier chunks' routes in the high half, and all in the low one.
        both = ct.sum(every * ct.where(is_earlier, 1 + (1 << 16), 1), axis=0, keepdims=True)
        totals, earlier = both & 0xFFFF, both >> 16
    else:
        totals = ct.load(counts, (counts.shape[0] - 1, 0), (1, BUCKETS), allow_tma=False)
        earlier = ct.load(counts, (chunk, 0), (1, BUCKETS), allow_tma=False)
    blocks = ct.cdiv(totals, ROWS)
    first = ct.cumsum(blocks, 1) - blocks
    # A tile cannot be indexed by a tile, so the first slots go through memory.
    ct.store(first_slots, (chunk, 0), first * ROWS + earlier, allow_tma=False)
    slot = ct.gather(first_slots, (chunk, bucket)) + rank
    _place(slots, owners, positions, route, bucket, slot, ROWS)
    if chunk == 0:
        _count_blocks(owners, blocks, ct.arange(BUCKETS, dtype=ct.int32) == experts, ROWS)
        if ROWS >= LEAST_COUNTED_ROWS:
            _count_padding(slots, first * ROWS + totals, totals > 0, ROWS)
    if queue is not None:
        _enqueue(queue, totals, first, blocks, ROWS)


@tile_kernel(do_not_specialize=("ends", "slots", "owners", "runs", "routes"), num_worker_warps=4)
def cut_into_blocks(
    ends: ct.Array,
    slots: ct.Array,
    owners: ct.Array,
    runs: ct.Array | None,
    routes: int,
    ROWS: Int,
    BUCKETS: Int,
) -> None:
    """The tables of routes that are sorted already. Those past the last end are inactive.

    An end counts as no less than any before it, and no more than `routes`.
    """
    follow_previous()
    bucket = ct.arange(BUCKETS, dtype=ct.int32)

    def end_of(own: ct.Tile) -> ct.Tile:
        given = ct.where(own < ends.shape[0], ct.gather(ends, own), routes)
        return ct.scan(min(max(given, 0), routes).astype(ct.int32), 0, max, 0)

    first, last = end_of(bucket - 1), end_of(bucket)
    blocks = ct.cdiv(last - first, ROWS)
    after, block = (
        ct.cumsum(blocks, 0),
        ct.bid(0) * CUT_BLOCKS + ct.arange(CUT_BLOCKS, dtype=ct.int32),
    )
    is_its = (block[:, None] >= (after - blocks)[None, :]) & (block[:, None] < after[None, :])

    def of_its_bucket(values: ct.Tile) -> ct.Tile:
        return ct.sum(ct.where(is_its, values[None, :], 0), axis=1, keepdims=True)

    slot = block[:, None] * ROWS + ct.arange(ROWS, dtype=ct.int32)[None, :]
    route = slot + of_its_bucket(first - (after - blocks) * ROWS)
    routes_after = of_its_bucket(last) - 1 - route
    ct.scatter(slots, slot, ct.where(routes_after >= 0, route, max(routes_after, -ROWS)))
    is_block = block[:, None] * ROWS < slots.shape[0]
    ct.scatter(owners, block[:, None], of_its_bucket(bucket + 1) - 1, mask=is_block)
    if ct.bid(0) == 0:
        _count_blocks(owners, blocks, bucket == ends.shape[0], ROWS)
    if runs is not None:
        list_run(runs, first, last)


@tile_kernel(do_not_specialize=("owners", "window", "first", "end", "experts"))
def find_window(owners: ct.Array, window: ct.Array, first: int, end: int, experts: int) -> None:
    """For the experts from `first` to before `end`. The last window has the inactive blocks too."""
    used, limit = ct.gather(owners, owners.shape[0] - 1), end + (end == experts)
    before = within = ct.zeros((_FILL,), ct.int32)
    for step in range(ct.cdiv(used, _FILL)):
        block = step * _FILL + ct.arange(_FILL, dtype=ct.int32)
        expert = ct.gather(owners, block, mask=block < used, padding_value=limit)
        before, within = before + (expert < first), within + ((expert >= first) & (expert < limit))
    values = ct.sum(before), ct.sum(within), first, end
    for position in ct.static_iter(range(len(values))):
        ct.scatter(window, position, values[position])
