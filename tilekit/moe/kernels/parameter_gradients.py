"""The gradients of weights and biases: sums over each expert's slots.

One block adds up all of an element, in slot order, so the bits never vary.
"""

import cuda.tile as ct

from ...kernel import tile_kernel
from ..common.addressing import ZERO, Int, divided, indices, load_floats, load_rows
from ..common.chaining import follow_previous
from ..common.configs import WeightGradientConfig

RUNS_PER_BLOCK = 16


@tile_kernel(do_not_specialize=("slots", "owners", "edges", "block_rows", "steps"))
def find_runs(
    slots: ct.Array, owners: ct.Array, edges: ct.Array, block_rows: int, steps: int
) -> None:
    """Expert `e` has the slots from `edges[2 * e]` up to `edges[2 * e + 1]`.

    `steps` is the bit length of the number of slots.
    """
    # A slot's key is twice its expert, and one more for padding. Keys never fall, so bisect.
    wanted = indices(ct.bid(0) * 2 * RUNS_PER_BLOCK, 2 * RUNS_PER_BLOCK)
    low = ct.zeros(wanted.shape, ct.int32)
    high = low + ct.gather(owners, owners.shape[0] - 1) * block_rows
    for _ in range(steps):
        middle = low + (high - low) // 2
        key = 2 * ct.gather(owners, middle // block_rows) + (ct.gather(slots, middle) < 0)
        is_before = (low < high) & (key < wanted)
        low, high = ct.where(is_before, middle + 1, low), ct.where(is_before, high, middle)
    ct.scatter(edges, wanted, low)


@tile_kernel(do_not_specialize=("edges", "runs"))
def order_runs(edges: ct.Array, runs: ct.Array, BUCKETS: Int) -> None:
    follow_previous()
    bucket = indices(0, BUCKETS)
    list_run(runs, ct.gather(edges, 2 * bucket), ct.gather(edges, 2 * bucket + 1))


def list_run(runs: ct.Array, firsts: ct.Tile, ends: ct.Tile) -> None:
    """Block `e` enters expert `e` with its first row and its number of rows, the busiest first.

    Work that starts in this order does not end with one multiprocessor on the longest sum.
    """
    expert, rival = ct.bid(0), indices(0, firsts.shape[0])
    counts = ct.where(rival < runs.shape[0], ends - firsts, -1)
    first = ct.sum(ct.where(rival == expert, firsts, 0))
    count = ct.sum(ct.where(rival == expert, counts, 0))
    rank = ct.sum(ct.where((counts > count) | ((counts == count) & (rival < expert)), 1, 0))
    if expert < runs.shape[0]:
        for column, value in ct.static_iter(enumerate((expert, first, count))):
            ct.scatter(runs, (rank, column), value)


def _run(runs: ct.Array, rank: int) -> tuple[int, ...]:
    return tuple(ct.gather(runs, (rank, i), check_bounds=False) for i in ct.static_iter(range(3)))


@tile_kernel(do_not_specialize="runs")
def weight_gradient(
    left: ct.Array,
    right: ct.Array,
    out: ct.Array,
    runs: ct.Array,
    config: ct.Constant[WeightGradientConfig],
) -> None:
    """`out[expert]` is `left.T @ right` over the expert's rows."""
    tiles = config.tiles
    BM, BN, BK = config.rows, tiles.columns, tiles.depth
    height, columns = ct.cdiv(config.m, BM), ct.cdiv(config.n, BN)

    def run_of(tile: int) -> tuple[int, ...]:
        return _run(runs, min(divided(tile, height * columns)[0], out.shape[0] - 1))

    def compute(tile: int, expert: int, first: int, count: int) -> None:
        # The blocks that run together share the shorter side in L2.
        within = divided(tile, height * columns)[1]
        if height * BM < columns * BN:
            n, m = divided(within, height)
        else:
            m, n = divided(within, columns)
        acc = ct.zeros((BM, BN), ct.float32)
        start = first // BK if config.is_padded else 0
        lefts = left if config.is_padded else left.slice(0, first, first + count)
        rights = right if config.is_padded else right.slice(0, first, first + count)
        for k in range(start, start + divided(count + BK - 1, BK)[0]):
            a = ct.load(lefts, (k, m), (BK, BM), padding_mode=ZERO, latency=tiles.latency)
            b = ct.load(rights, (k, n), (BK, BN), padding_mode=ZERO, latency=tiles.latency)
            acc = ct.mma(a.transpose(), b, acc)
        ct.store(out, (expert, m, n), acc.astype(out.dtype).reshape((1, BM, BN)))

    if tiles.persistent:
        # The tiles get shorter, so every other round deals them out backwards.
        total, blocks = out.shape[0] * height * columns, ct.num_blocks(0)

        def tile_at(turn: int) -> int:
            return turn * blocks + ct.where(turn & 1 == 0, ct.bid(0), blocks - 1 - ct.bid(0))

        # Each run is read a tile ahead, so the tensor cores do not wait for it.
        run = run_of(tile_at(0))
        for turn in range(total // blocks + (tile_at(total // blocks) < total)):
            following = run_of(tile_at(turn + 1))
            compute(tile_at(turn), *run)
            run = following
    else:
        compute(ct.bid(0), *run_of(ct.bid(0)))


@tile_kernel(do_not_specialize=("runs", "slots", "route_weights", "out"))
def bias_gradient(
    rows: ct.Array,
    route_weights: ct.Array | None,
    out: ct.Array,
    runs: ct.Array,
    slots: ct.Array,
    N: Int,
    SLOTS: Int,
    WIDTH: Int,
) -> None:
    """`out[expert]` is the weighted sum of the rows in the expert's slots."""
    n = ct.bid(0)
    expert, first, count = _run(runs, ct.bid(1))
    total = ct.zeros((SLOTS, WIDTH), ct.float32)
    for step in range(ct.cdiv(count, SLOTS)):
        rank = indices(step * SLOTS, SLOTS)
        slot, live = first + rank, rank < count
        own = load_rows(rows, slot, live, n, WIDTH, N).astype(ct.float32)
        if route_weights is not None:
            own = own * load_floats(route_weights, ct.gather(slots, slot), live)[:, None]
        total += own
    ct.scatter(out, (expert, indices(n * WIDTH, WIDTH)), ct.sum(total, axis=0).astype(out.dtype))
