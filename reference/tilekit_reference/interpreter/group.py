"""A launch in progress, and the groups of its blocks that run in lockstep."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir import Op
from ..ir.elements import Array
from ..ir.flow import Flow
from .memory.space import Memory

Grid = tuple[int, int, int]
PADDINGS = ("zero", "huge", "nan")


@dataclass(slots=True)
class Trail:
    """Where a launch has been, even one that failed."""

    flow: Flow | None = None
    visited: set[int] = field(default_factory=set)
    """The numbers of the basic blocks that ran."""
    padded: Op | None = None
    """The first load that gave undetermined padding."""
    unmodelled: dict[Op, str] = field(default_factory=dict)
    """The products that `exact_mma` cannot give the GPU's bits, each with the reason."""
    unfinished: Sequence[Any] = ()
    """The sanitizer's record of the launches that may still run when the next one starts early."""


@dataclass(slots=True)
class Launch:
    name: str
    grid: Grid
    seed: int | None = None
    """Chooses the order of the blocks."""
    padding: str = "nan"
    """What undetermined padding reads as: one of PADDINGS."""
    quiet: bool = False
    """Whether to leave out the kernel's printing, as when a launch is repeated on copies."""
    exact_mma: bool = False
    """Whether matrix products follow Hopper's instructions."""
    unfinished: Sequence[Any] = ()
    """If this launch starts early, those of the Trail of the one before it on its stream."""
    needs_unused_results: bool = False
    memory: Memory = field(default_factory=Memory)
    trail: Trail = field(default_factory=Trail)

    def block(self, number: int) -> Grid:
        """The (x, y, z) of a block. Numbers count x fastest."""
        rest, x = divmod(int(number), self.grid[0])
        z, y = divmod(rest, self.grid[1])
        return x, y, z


@dataclass(slots=True, eq=False)
class Group:
    """Blocks at the same place in the program. Lane `i` of every value belongs to `blocks[i]`."""

    launch: Launch
    blocks: Array
    values: list[Any]
    notes: dict[object, list[Any]]
    """For each observer that keeps notes: an array or None beside each value."""
    place: int = 0

    @property
    def planes(self) -> list[list[Any]]:
        return [self.values, *self.notes.values()]

    def coordinates(self) -> list[Array]:
        coordinates, rest = [], self.blocks
        if self.launch.grid[1:] == (1, 1):
            return [rest.astype(np.int32), *np.zeros((2, 1), np.int32)]
        for size in self.launch.grid:
            if len(rest) > 1 and rest.min() == rest.max():
                rest = rest[:1]
            if size == 1:
                coordinates.append(np.zeros(1, np.int32))
            else:
                rest, coordinate = np.divmod(rest, size)
                coordinates.append(coordinate.astype(np.int32))
        return coordinates

    def describe(self, op: Op, lane: int, message: str) -> str:
        block = self.launch.block(self.blocks[lane])
        return f"{message}\nin block {block} of kernel {self.launch.name}:\n{op.location}"

    def subset(self, lanes: Array, live: Sequence[int]) -> "Group":
        planes = [list(plane) for plane in self.planes]
        for plane in planes:
            for slot in live:
                if plane[slot] is not None and len(plane[slot]) > 1:
                    plane[slot] = plane[slot][lanes]
        notes = dict(zip(self.notes, planes[1:], strict=True))
        return Group(self.launch, self.blocks[lanes], planes[0], notes, self.place)

    def absorb(self, other: "Group", live: Sequence[int]) -> None:
        counts = len(self.blocks), len(other.blocks)
        for mine, theirs in zip(self.planes, other.planes, strict=True):
            for slot in live:
                mine[slot] = _joined(mine[slot], theirs[slot], counts)
        self.blocks = np.concatenate([self.blocks, other.blocks])


def _joined(first: Any, second: Any, counts: tuple[int, int]) -> Any:
    if first is second and (first is None or len(first) == 1):
        return first
    if first is None or second is None:  # a clean taint
        clean = np.zeros_like((second if first is None else first)[:1])
        first, second = (clean, second) if first is None else (first, clean)
    shape = map(max, first.shape[1:], second.shape[1:])
    joined = np.empty((sum(counts), *shape), first.dtype)
    joined[: counts[0]], joined[counts[0] :] = first, second
    return joined
