"""The tiles that each GEMM has unless they were tuned."""

import math
from dataclasses import replace
from types import ModuleType

from ..common.configs import ALIGNED, Tiles, power_of_two
from . import hopper, untuned
from .problem import Problem

_BY_ARCHITECTURE = {"sm_90": hopper}


def tables_of(architecture: str) -> ModuleType:
    return _BY_ARCHITECTURE.get(architecture, untuned)


def for_gemm(architecture: str, problem: Problem) -> Tiles | None:
    """Every problem has some, except for tall blocks."""
    own = tables_of(architecture).GEMM
    odd = (problem.meets(condition) for condition in untuned.ODD_LAYOUTS)
    return problem.look_up(untuned.ODD_LAYOUTS if any(odd) else own)


def for_weight_gradient(
    architecture: str, rows: int, m: int, n: int, few_and_long: bool
) -> tuple[int, Tiles]:
    """A tile's rows, and the rest of it. Its depth divides `rows`, so it spans no two experts."""
    if m % ALIGNED or n % ALIGNED:
        height, tiles = 64, untuned.RAGGED
    else:
        tables = tables_of(architecture)
        height, tiles = 128, tables.LONG_WEIGHT_GRADIENT if few_and_long else tables.WEIGHT_GRADIENT
    columns = min(tiles.columns, max(64, power_of_two(n)))
    tiles = replace(tiles, columns=columns, depth=math.gcd(tiles.depth, rows))
    return min(height, max(64, power_of_two(m))), tiles
