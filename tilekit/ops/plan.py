"""An operation's arrays and launches, as data. Nothing here launches or allocates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import symbolic
from ..arrays import ALIGNMENT, ArraySpec, Stream, View, dtypes
from ..core.backend import LARGEST_GRID_SIDE, Launch
from ..kernel import TileKernel, kernel_of
from ..tuning.choices import Choice
from ..tuning.space import TuningKey

Choices = Iterable[tuple[TuningKey, Choice]]
HOPPER, HOPPER_MULTIPROCESSORS = "sm_90", 132


@dataclass(frozen=True)
class Spec:
    """A contiguous array. A first extent of None follows from the number of tokens."""

    shape: tuple[Any, ...]
    dtype: str
    alignment: int = ALIGNMENT

    @classmethod
    def of(cls, view: View, batched: bool = False) -> "Spec":
        shape = symbolic.concrete((None, *view.shape[1:]) if batched else view.shape)
        return cls(shape, view.dtype, ALIGNMENT if view.is_aligned else view.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.ITEMSIZES[self.dtype]

    def array(self) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype, alignment=self.alignment)


class Machine(NamedTuple):
    """What a plan depends on, besides its operation and its number of tokens."""

    architecture: str
    multiprocessors: int
    """They decide grids, and never a key."""
    tuned: frozenset[tuple[str, str]]
    """Each tuning key that has a stored choice, with that choice."""

    @classmethod
    def of(
        cls,
        architecture: str | None,
        multiprocessors: int | None = None,
        gpu: str | None = None,
        choices: Choices = (),
    ) -> "Machine":
        """A CPU plans as Hopper. A GPU takes its own choices, then others of its architecture."""
        architecture = architecture or HOPPER
        ranked = sorted(choices, key=lambda pair: (pair[1].gpu == gpu, pair[1].gpu))
        tuned = {key.key: own.config for key, own in ranked if own.architecture == architecture}
        return cls(
            architecture, multiprocessors or HOPPER_MULTIPROCESSORS, frozenset(tuned.items())
        )


class Named(str):
    """Stands for one of a plan's arrays among a launch's arguments."""


def substituted(args: tuple[Any, ...], arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments, with an array in the place of each Named."""
    own = (arrays[arg] if type(arg) is Named else arg for arg in args)
    return tuple(substituted(arg, arrays) if type(arg) is tuple else arg for arg in own)


class Step(NamedTuple):
    kernel: TileKernel
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    starts_early: bool

    def launch_on(self, arrays: Mapping[str, Any], stream: Stream | None = None) -> Launch:
        launch = kernel_of(self.kernel).describe(self.grid, stream, substituted(self.args, arrays))
        return launch._replace(starts_early=self.starts_early)


@dataclass
class Plan:
    machine: Machine
    arrays: dict[str, Spec] = field(default_factory=dict)
    """How the kernels see each array. Whichever the caller does not bring is allocated."""
    workspaces: list[str] = field(default_factory=list)
    """The arrays that the caller never sees."""
    overlays: list[str] = field(default_factory=list)
    """Workspaces that share their memory, so each use of one ends the uses of the others."""
    steps: list[Step] = field(default_factory=list)

    def array(self, name: str, like: Spec | str, *shape: int) -> Named:
        """`like` is a dtype, or an argument, whose own shape is the default."""
        like = Spec((), like) if isinstance(like, str) else like
        self.arrays[name] = Spec(shape or like.shape, like.dtype, like.alignment)
        return Named(name)

    def optional(self, name: str, spec: Spec | None) -> Named | None:
        return self.array(name, spec) if spec else None

    def workspace(self, name: str, dtype: str, *shape: int) -> Named:
        self.workspaces += [name] * (name not in self.workspaces)
        return self.array(name, dtype, *shape)

    def overlay(self, name: str, dtype: str, *shape: int) -> Named:
        """Its shape may not depend on the number of tokens."""
        self.overlays.append(name)
        return self.workspace(name, dtype, *shape)

    def hosts(self) -> dict[str, str]:
        """For each overlay but the largest, that one."""
        largest = max(self.overlays, key=lambda name: self.arrays[name].nbytes, default="")
        return {name: largest for name in self.overlays if name != largest}

    def launch(
        self, kernel: TileKernel, grid: tuple[int, ...], *args: Any, early: bool = True
    ) -> None:
        self.steps.append(Step(kernel, grid, args, early))

    def without_storage(self) -> list[Launch]:
        """The launches on ArraySpecs, as warm-up needs them."""
        specs = {name: spec.array() for name, spec in self.arrays.items()}
        return [step.launch_on(specs) for step in self.steps]


def tall_grid(columns: int, rows: int, per_block: int) -> tuple[int, int, int]:
    """The y side of a grid may be too short for the groups of rows, so they go on along z."""
    groups = -(-rows // per_block)
    return columns, min(groups, LARGEST_GRID_SIDE), -(-groups // LARGEST_GRID_SIDE)
