"""The layout of a routing's tables, which follows from the numbers of routes and of experts."""

from typing import NamedTuple

from ...ops.plan import Named
from .configs import FULL_ROWS, LEAST_COUNTED_ROWS

TABLES = ("slots", "owners", "positions", "queue")
"""`kernels/routing.py` says what they hold. Only some routings have the last."""
BLOCK_TABLES = Named("slots"), Named("owners")
_ROWS_BY_ROUTES_PER_EXPERT = ((8, 16), (20, 32), (48, 64), (2**31, FULL_ROWS))
FEWEST_ROWS = _ROWS_BY_ROUTES_PER_EXPERT[0][1]
_QUEUED_ROUTES_PER_EXPERT = 96, 200
"""With fewer, few experts overflow a block. With more, one has plain blocks too, and the two
launches would each read its weights."""


def tier(routes: int, experts: int) -> tuple[int, int]:
    """Which height of block the routes get, and whether a queue. Neither falls as they grow."""
    return (
        sum(routes > most * experts for most, _ in _ROWS_BY_ROUTES_PER_EXPERT),
        sum(routes > max(bound * experts, FULL_ROWS) for bound in _QUEUED_ROUTES_PER_EXPERT),
    )


def count_buckets(experts: int) -> int:
    """The size of a tile that has each expert, and the inactive routes."""
    return max(16, 1 << experts.bit_length())


class Sorting(NamedTuple):
    routes: int
    rows: int
    """The slots in a block."""
    blocks: int
    has_queue: bool

    @classmethod
    def of(cls, routes: int, experts: int) -> "Sorting":
        height, queue = tier(routes, experts)
        rows = _ROWS_BY_ROUTES_PER_EXPERT[height][1]
        # Each bucket in use may waste all but one slot of a block.
        blocks = (routes + min(routes, experts + 1) * (rows - 1)) // rows
        return cls(routes, rows, blocks, queue == 1)

    @property
    def slots(self) -> int:
        return self.blocks * self.rows

    @property
    def table_sizes(self) -> dict[str, int]:
        owners = self.blocks + 1 + (self.rows >= LEAST_COUNTED_ROWS)
        sizes = self.slots, owners, self.routes, *[self.blocks + 2] * self.has_queue
        return dict(zip(TABLES, sizes, strict=False))
