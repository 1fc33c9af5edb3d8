"""Tiles that are small enough for every architecture's shared memory and registers."""

from ..common.configs import Tiles
from .problem import Table

_EVERY_HEIGHT = (16, 32, 64, 128)
RAGGED = Tiles(64, 32, 2, group=8)
ODD_LAYOUTS: Table = {
    "ragged": dict.fromkeys(_EVERY_HEIGHT, RAGGED),
    # Converting the weights to the input's dtype takes many registers.
    "fp8 weights, not fp8 input": dict.fromkeys(_EVERY_HEIGHT, Tiles(64, 64, 1, group=8)),
    "4-bit weights, transposed": dict.fromkeys(_EVERY_HEIGHT, Tiles(64, 32, 1, group=8)),
}
"""These come before any architecture's own table."""
GEMM: Table = {
    "fp8 input": {
        **dict.fromkeys((16, 32, 64), Tiles(64, 128, 2, group=8)),
        128: Tiles(64, 128, 1, 8, group=8),
    },
    # Without TMA the preloaded scales lie in registers, and four warps have too few.
    "4-bit weights": {
        **dict.fromkeys((16, 32, 64), Tiles(64, 128, 1, 8, swap=True, group=8, chained=True)),
        128: Tiles(64, 128, 1, 8, swap=True, group=8),
    },
    "dense": {
        **dict.fromkeys((16, 32), Tiles(64, 64, 2, group=8, chained=True)),
        64: Tiles(128, 64, 2, group=8, chained=True),
        128: Tiles(128, 64, 1, 8, group=8),
    },
}
WEIGHT_GRADIENT = LONG_WEIGHT_GRADIENT = GEMM["dense"][64]
RUN_OCCUPANCIES = None, None
