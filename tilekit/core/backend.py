"""What a backend is asked to do."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ..arrays import Stream, View
from ..errors import ArgumentError
from ..support import caller
from .arguments import Arguments
from .specialization import Code, Family, Specialization, Target

Grid = tuple[int, int, int]
LARGEST_GRID = 2**24 - 1
LARGEST_GRID_SIDE = 65535
"""A GPU's limit along y and z."""


class Launch(NamedTuple):
    family: Family
    grid: Grid
    stream: Stream | None
    arguments: Arguments
    starts_early: bool
    """Programmatic dependent launch."""
    args: tuple[Any, ...]
    """The caller's value for each parameter."""

    def moved(self, copies: dict[View, View], device: int) -> "Launch":
        """The same launch on copies of its arrays."""
        return self._replace(arguments=self.arguments.moved(copies, device))

    @property
    def specialization(self) -> Specialization:
        return self.family.get(self.arguments.key)


class Backend(ABC):
    target: Target
    named_device: int | None = None

    def __eq__(self, other: Any) -> bool:
        return (self.target, self.named_device) == (other.target, other.named_device)

    def __hash__(self) -> int:
        return hash(self.target)

    @abstractmethod
    def compile(self, specialization: Specialization) -> Code: ...

    @abstractmethod
    def launch(self, launch: Launch) -> Code:
        """Returns the code that ran."""

    @abstractmethod
    def prepare(self, launch: Launch) -> Code:
        """The code that the launch would run, compiled and loaded."""

    def multiprocessors(self) -> int | None:
        """None where the target is not a GPU at hand."""
        return None

    def gpu_name(self) -> str | None:
        """Likewise."""
        return None

    def check_grid(self, grid: Grid) -> None:
        if grid[1] | grid[2] > LARGEST_GRID_SIDE:
            message = (
                f"`grid` is {grid}, and a GPU allows at most {LARGEST_GRID_SIDE} blocks along y and"
                " z. Put the long side along x."
            )
            if self.target.architecture:
                raise ArgumentError(message)
            caller.warn(message)

    def warm(self, specialization: Specialization) -> None:
        specialization.build(self.target, self.compile)


Backends = tuple[Backend, ...]


class Need(NamedTuple):
    """What a warm-up must compile, and for where."""

    specialization: Specialization
    backends: Backends
