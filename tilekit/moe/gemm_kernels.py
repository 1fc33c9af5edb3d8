"""The grouped GEMM, and the weighted sum that ends a layer."""

import math

import cuda.tile as ct

from .chaining import chained_kernel, follow_previous

Int, Bool = ct.Constant[int], ct.Constant[bool]
ZERO = ct.PaddingMode.ZERO
_LOG2_E = math.log2(math.e)
SORTED = 0
"""As ROUTES_PER_ROW: the input has a row for each slot."""


@chained_kernel(do_not_specialize=("slots", "owners", "route_weights"))
def grouped_gemm(
    x: ct.Array, weights: ct.Array, out: ct.Array, slots: ct.Array, owners: ct.Array,
    route_weights: ct.Array | None, N: Int, K: Int, ROUTES_PER_ROW: Int, SORTED_OUT: Bool,
    GATED: Bool, BM: Int, BN: Int, BK: Int, GROUP: Int, SWAP: Bool, PERSISTENT: Bool,
    LATENCY: ct.Constant[int | None],
) -> None:  # fmt: skip
    """Multiplies each block of slots by its expert.

    With GATED, `weights` is [experts, 2, N, K] and the result is silu(gate) * up. One MMA serves
    both halves, which is a tenth faster than one for each.
    """
    follow_previous()
    width = BN // 2 if GATED else BN
    columns = ct.cdiv(N, width)

    def compute(tile: int, blocks: int) -> None:
        # GROUP blocks go through the columns together, to share weights in L2.
        first = tile // (GROUP * columns) * GROUP
        height = 1 if GROUP == 1 else min(blocks - first, GROUP)
        m, n = first + tile % (GROUP * columns) % height, tile % (GROUP * columns) // height
        expert = ct.gather(owners, m, check_bounds=False)
        route = ct.gather(slots, m * BM + ct.arange(BM, dtype=ct.int32), check_bounds=False)
        live, active = (route >= 0)[:, None], (expert >= 0) & (expert < weights.shape[0])
        row_start = (max(route, 0) // max(ROUTES_PER_ROW, 1) * K)[:, None]

        acc = ct.zeros((BN, BM) if SWAP else (BM, BN), ct.float32)
        for k in range(ct.where(active, ct.cdiv(K, BK), 0)):
            if ROUTES_PER_ROW == SORTED:
                rows = ct.load(x, (m, k), (BM, BK), padding_mode=ZERO, latency=LATENCY)
            else:
                # With a constant K the compiler sees aligned rows, and pipelines this gather.
                depth = (k * BK + ct.arange(BK, dtype=ct.int32))[None, :]
                wanted = live if K % BK == 0 else live & (depth < K)
                rows = x.get_raw_memory().load_offset(
                    row_start + depth, mask=wanted, latency=LATENCY
                )
            index = (expert, 0, n, k) if GATED else (expert, n, k)
            shape = (1, 2, width, BK) if GATED else (1, BN, BK)
            w = ct.load(weights, index, shape, padding_mode=ZERO, latency=LATENCY).reshape((BN, BK))
            # Hopper's MMA wants 64 rows on its left, which few routes cannot give and weights can.
            acc = ct.mma(w, rows.transpose(), acc) if SWAP else ct.mma(rows, w.transpose(), acc)

        if GATED:
            half = (width, BM) if SWAP else (BM, width)
            acc, up = (
                ct.extract(acc, (0, 0), half),
                ct.extract(acc, (1, 0) if SWAP else (0, 1), half),
            )
            damping = 1 + ct.exp2(acc * -_LOG2_E, flush_to_zero=True)
            acc = ct.truediv(acc, damping, rounding_mode=ct.RoundingMode.APPROX) * up
        if route_weights is not None:
            scale = route_weights.get_raw_memory().load_offset(route, mask=(route >= 0) & active)
            acc = acc * (scale[None, :] if SWAP else scale[:, None])
        result = acc.astype(out.dtype).transpose() if SWAP else acc.astype(out.dtype)
        if SORTED_OUT:
            ct.store(out, (m, n), result)
        else:
            column = (n * width + ct.arange(width, dtype=ct.int32))[None, :]
            wanted = live if N % width == 0 else live & (column < N)
            out.get_raw_memory().store_offset((route * N)[:, None] + column, result, mask=wanted)

    if PERSISTENT:
        used = ct.gather(owners, owners.shape[0] - 1, check_bounds=False)
        for tile in range(ct.bid(0), used * columns, ct.num_blocks(0)):
            compute(tile, used)
    else:
        compute(ct.bid(0), owners.shape[0] - 1)


@chained_kernel(do_not_specialize=("positions", "route_weights"))
def sum_routes(
    rows: ct.Array, positions: ct.Array, route_weights: ct.Array, out: ct.Array, TOP_K: Int,
    WIDTH: Int,
) -> None:  # fmt: skip
    """Weights and adds up each token's rows, which are in slot order."""
    follow_previous()
    n = ct.bid(0)
    for token in range(ct.bid(1), out.shape[0], ct.num_blocks(1)):
        total = ct.zeros((1, WIDTH), ct.float32)
        for choice in ct.static_iter(range(TOP_K)):
            slot = ct.gather(positions, token * TOP_K + choice, check_bounds=False)
            weight = ct.gather(route_weights, (token, choice), check_bounds=False)
            row = ct.load(rows, (slot, n), (1, WIDTH), allow_tma=False).astype(ct.float32)
            # An inactive route's zeros stay zeros, whatever its weight.
            total += row * ct.where(row == 0, 0.0, weight)
        ct.store(out, (token, n), total.astype(out.dtype), allow_tma=False)
