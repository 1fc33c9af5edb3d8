"""Tile shapes, by rows per expert and by architecture."""

from functools import cache
from typing import NamedTuple

from .. import modes
from ..arrays import HOST
from ..gpu import driver


class Tiles(NamedTuple):
    columns: int
    depth: int
    occupancy: int
    warps: int = 4
    swap: bool = False
    persistent: bool = False
    latency: int | None = None
    group: int = 8


def block_rows(routes: int, experts: int) -> int:
    """The height of a block of slots. It never falls as `routes` grows."""
    per_expert = routes / experts
    return 16 if per_expert <= 8 else 32 if per_expert <= 20 else 64 if per_expert <= 48 else 128


def machine(device: int) -> tuple[str, int]:
    """The architecture to tune for, and its multiprocessors. A CPU runs Hopper's tiles."""
    target, forced = modes.current.get().target, modes.forced_backend()
    if device >= 0 or ((device != HOST or forced == "cuda") and driver.has_device()):
        gpu = driver.device(device if device >= 0 else driver.current_device())
        return target or gpu.architecture, gpu.multiprocessors
    return target or "sm_90", 132


@cache
def choose(architecture: str, rows: int, n: int, k: int, gated: bool, few: bool) -> Tiles:
    return Tiles(64, 64, 2, swap=rows < 64)
