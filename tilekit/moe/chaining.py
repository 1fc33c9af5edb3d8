"""Lets each MoE kernel be launched while the one before it still runs, on Hopper and newer.

That hides the launch latency, which is much of a decoding step's time.
"""

from collections.abc import Callable
from typing import Any

import cuda.tile as ct

from ..kernel import TileKernel, tile_kernel


def chained_kernel(**options: Any) -> Callable[[Callable[..., None]], TileKernel]:
    """As `tile_kernel`, for a kernel whose first statement is `follow_previous()`.

    A kernel with a constant named CHAINED makes that call only when the constant is true.
    """

    def decorate(function: Callable[..., None]) -> TileKernel:
        kernel = tile_kernel(function, **options)
        kernel._family.starts_early = lambda key: key.constants.get("CHAINED", True)
        return kernel

    return decorate


def follow_previous() -> None:
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
