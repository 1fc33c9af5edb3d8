"""The tiles of a decoding step's matrix-vector kernels."""

import math
from typing import NamedTuple

from ...arrays import ALIGNMENT
from ...ops.plan import HOPPER_MULTIPROCESSORS
from ..common.configs import power_of_two
from ..formats import Stack
from .shipped import tables_of

_SHORT_ROW, _LONG_ROW, _LEAST_DEPTH = 512, 8192, 128
_WARPS, _LEAST_RUNS, _PARTS = 4, 4, 4
_LARGE_EXPERT = 48 << 20


class VectorTiles(NamedTuple):
    """VectorConfig explains the first three."""

    rows: int
    depth: int
    parts: int
    occupancy: int | None = None
    warps: int = _WARPS

    @property
    def hints(self) -> dict[str, int | None]:
        return {"occupancy": self.occupancy, "num_worker_warps": self.warps}


def for_first(architecture: str, stack: Stack, is_gated: bool) -> VectorTiles:
    """Twice the threads take FP8 in half the steps, each of which waits for memory."""
    (_, height, k), lanes = stack.shape, 1 + is_gated
    tiles = _for_any(architecture, stack, lanes, height // lanes)
    depth = 2 * _longest_step(stack, lanes)
    if _is_tuned_fp8(stack, tiles) and is_gated and not k % depth:
        usual, _ = tables_of(architecture).RUN_OCCUPANCIES
        return tiles._replace(depth=depth, occupancy=usual, warps=2 * _WARPS)
    return tiles


def for_second(architecture: str, stack: Stack, top_k: int, tokens: int) -> VectorTiles:
    """Blocks of FP8 that cannot all run at once take twice the rows, in shorter steps."""
    n, lanes = stack.shape[1], power_of_two(top_k)
    tiles = _for_any(architecture, stack, lanes, n)
    rows, depth = 2 * tiles.rows, tiles.depth // 2
    may_halve = tiles.depth == _longest_step(stack, lanes) and not n % rows
    if _is_tuned_fp8(stack, tiles) and may_halve and depth >= _LEAST_RUNS * stack.format.run:
        usual, _ = tables_of(architecture).RUN_OCCUPANCIES
        is_one_wave = tokens * (n // tiles.rows) <= usual * HOPPER_MULTIPROCESSORS
        return tiles if is_one_wave else VectorTiles(rows, depth, tiles.parts, usual)
    return tiles


def _is_tuned_fp8(stack: Stack, tiles: VectorTiles) -> bool:
    return stack.format.bits == 8 and tiles.occupancy is not None


def _for_any(architecture: str, stack: Stack, lanes: int, n: int) -> VectorTiles:
    k = stack.shape[2]
    if stack.format.bits < 16:
        return _for_runs(stack, lanes, n)._replace(occupancy=_occupancy(architecture, stack))
    if lanes > 2:
        return VectorTiles(2, max(_LEAST_DEPTH, min(1024 // lanes, power_of_two(k))), 1)
    depth = max(_LEAST_DEPTH, min(1024, power_of_two(k)))
    return VectorTiles(4 if k > _LONG_ROW else 4 // lanes, depth, 1)


def _longest_step(stack: Stack, lanes: int) -> int:
    return 32 * _WARPS * stack.format.run // lanes


def _for_runs(stack: Stack, lanes: int, n: int) -> VectorTiles:
    """A part has a run for each thread. The last step may pass the rows' end, but not by much.

    Short rows take two steps, which leaves fewer threads' sums to add up.
    """
    k, shortest = stack.shape[2], _LEAST_RUNS * stack.format.run
    depth = longest = _longest_step(stack, lanes)
    while depth > shortest and (-k % depth > k // 8 or k <= depth <= _SHORT_ROW):
        depth //= 2
    rows = math.gcd(n, _PARTS * longest // depth)
    return VectorTiles(rows, depth, min(rows, _PARTS))


def _occupancy(architecture: str, stack: Stack) -> int | None:
    """Runs that are not aligned go through shared memory, and need all the registers."""
    is_aligned = stack.values.alignment == ALIGNMENT and not stack.shape[2] % stack.format.run
    usual, large = tables_of(architecture).RUN_OCCUPANCIES
    own = large if math.prod(stack.shape[1:]) >= _LARGE_EXPERT else usual
    return own if is_aligned else None
