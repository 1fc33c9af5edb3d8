"""The tiles that each kernel has unless they were tuned."""

import math
from dataclasses import replace

from ...arrays import ALIGNMENT
from ..common.configs import ALIGNED, Tiles, power_of_two
from ..formats import Format, Stack
from . import hopper, untuned
from .problem import Problem

_BY_ARCHITECTURE = {"sm_90": hopper}
_SHORT_ROW, _LONG_ROW, _LEAST_VECTOR_DEPTH = 512, 8192, 128
_VECTOR_THREADS, _LEAST_RUNS, _PARTS = 128, 4, 4
_LARGE_EXPERT = 48 << 20


def for_gemm(architecture: str, problem: Problem) -> Tiles | None:
    """Every problem has some, except for tall blocks."""
    own = _BY_ARCHITECTURE.get(architecture, untuned).GEMM
    odd = (problem.meets(condition) for condition in untuned.ODD_LAYOUTS)
    return problem.look_up(untuned.ODD_LAYOUTS if any(odd) else own)


def for_weight_gradient(architecture: str, rows: int, m: int, n: int) -> tuple[int, Tiles]:
    """A tile's rows, and the rest of it. Its depth divides `rows`, so it spans no two experts."""
    if m % ALIGNED or n % ALIGNED:
        height, tiles = 64, untuned.RAGGED
    else:
        height, tiles = 128, _BY_ARCHITECTURE.get(architecture, untuned).WEIGHT_GRADIENT
    columns = min(tiles.columns, max(64, power_of_two(n)))
    tiles = replace(tiles, columns=columns, depth=math.gcd(tiles.depth, rows))
    return min(height, max(64, power_of_two(m))), tiles


def vector_occupancy(architecture: str, stack: Stack) -> int | None:
    """Runs that are not aligned go through shared memory, and need all the registers."""
    is_aligned = stack.values.alignment == ALIGNMENT and not stack.shape[2] % stack.format.run
    usual, large = _BY_ARCHITECTURE.get(architecture, untuned).RUN_OCCUPANCIES
    own = large if math.prod(stack.shape[1:]) >= _LARGE_EXPERT else usual
    return own if stack.format.bits < 16 and is_aligned else None


def for_vectors(matrices: int, n: int, k: int, format: Format) -> tuple[int, int, int]:
    """A VectorConfig's rows, depth and parts."""
    lanes = power_of_two(matrices)
    if format.bits < 16:
        return _for_runs(lanes, n, k, format.run)
    if lanes > 2:
        return 2, max(_LEAST_VECTOR_DEPTH, min(1024 // lanes, power_of_two(k))), 1
    depth = max(_LEAST_VECTOR_DEPTH, min(1024, power_of_two(k)))
    return 4 if k > _LONG_ROW else 4 // lanes, depth, 1


def _for_runs(lanes: int, n: int, k: int, run: int) -> tuple[int, int, int]:
    """A part has a run for each thread. The last step may pass the rows' end, but not by much.

    Short rows take two steps, which leaves fewer threads' sums to add up.
    """
    depth = size = _VECTOR_THREADS * run // lanes
    while depth > _LEAST_RUNS * run and (-k % depth > k // 8 or k <= depth <= _SHORT_ROW):
        depth //= 2
    rows = math.gcd(n, _PARTS * size // depth)
    return rows, depth, min(rows, _PARTS)
