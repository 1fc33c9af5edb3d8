"""The order in which a launch's blocks start, and which of them start together."""

import math
import random
from collections.abc import Iterator
from itertools import product

import numpy as np

from ..ir.elements import Array
from .group import Grid
from .plan import Plan


def batches(plan: Plan, grid: Grid, seed: int | None) -> Iterator[Array]:
    """Block numbers. Seed 0 runs them singly and backwards; others shuffle and vary the size."""
    size, total = plan.batch, math.prod(grid)
    if plan.shares_factors and seed is None and grid[1] > 1 and grid[0] * grid[1] > size:
        return _patches(grid, size)
    if plan.multiplies and size // 4 <= grid[0] < size:
        size = grid[0]  # a row of the grid shares one factor, which makes one large GEMM
    if seed is None:
        return (np.arange(start, min(start + size, total)) for start in range(0, total, size))
    return _shuffled(total, size, seed)


def _patches(grid: Grid, size: int) -> Iterator[Array]:
    """A square of a matmul's grid has the fewest distinct factors to load."""
    columns, rows, layers = grid
    height = min(rows, max(1 << (size.bit_length() - 1) // 2, size // columns))
    width = size // height
    for z, y, x in product(range(layers), range(0, rows, height), range(0, columns, width)):
        starts = (z * rows + np.arange(y, min(y + height, rows))) * columns
        yield (starts[:, None] + np.arange(x, min(x + width, columns))).ravel()


def _shuffled(total: int, size: int, seed: int) -> Iterator[Array]:
    order = np.random.default_rng(seed).permutation(total) if seed else np.arange(total)[::-1]
    sizes, start = random.Random(seed), 0
    largest = max(1, min(size, total // 4)) if seed else 1
    while start < total:
        end = start + round(largest ** sizes.random())
        yield order[start:end]
        start = end
