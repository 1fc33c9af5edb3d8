"""The calls behind manifest-moe-v1.json and bundle-moe-v1.zip, which release 0.1 wrote."""

import cuda.tile as ct
import numpy as np
from ml_dtypes import bfloat16

from tilekit import tile_kernel
from tilekit.moe import MoeInputMode, MoeRouting, expert_layer, routed_grouped_matmul


@tile_kernel
def pick(table, ids, out, shift):
    """Release 0.1 moved this gather above its guard when `shift` was a multiple of 16."""
    i = ct.load(ids, (ct.bid(0),), ())
    if i < 0:
        ct.store(out, (ct.bid(0),), 0.0)
        return
    ct.store(out, (ct.bid(0),), ct.gather(table, i, check_bounds=False) + shift)


def ones(*shape):
    return np.ones(shape, bfloat16)


def call_pick():
    pick[2](np.ones(4, np.float32), np.int32([-2 * 10**9, 1]), out := np.ones(2, np.float32), 16)
    assert out.tolist() == [0, 17]


def call_moe(sizes=((3, np.int32), (100, np.int64))):
    for tokens, dtype in sizes:
        ids, scales = np.arange(tokens * 2, dtype=dtype) % 4, np.ones((tokens, 2), np.float32)
        routing, x = MoeRouting(ids.reshape(tokens, 2), 4), ones(tokens, 64)
        rows = routed_grouped_matmul(x, ones(4, 32, 64), routing, MoeInputMode.TOKEN_ROWS)
        rows = routed_grouped_matmul(
            rows, ones(4, 8, 32), routing, MoeInputMode.ROUTED_ROWS, scales
        )
        assert (rows == 64 * 32).all()
        out = expert_layer(x, ones(4, 64, 64), ones(4, 48, 32), routing, scales)
        assert (out == 2 * 32 * 64 * 64).all()
    routing = MoeRouting(np.zeros((1, 2), np.int32), 4)
    rows = routed_grouped_matmul(ones(1, 2048), ones(4, 64, 2048), routing, MoeInputMode.TOKEN_ROWS)
    assert (rows == 2048).all()
