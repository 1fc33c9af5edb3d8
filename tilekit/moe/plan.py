"""A MoE call's launches as data. Nothing here launches or allocates."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from ..arrays import ArraySpec, dtypes
from ..core.backend import LARGEST_GRID_SIDE
from ..core.specialization import Specialization
from ..kernel import Launcher, TileKernel
from ..serving.operations import Operation, Spec
from . import configs

TABLES = ("slots", "owners", "positions")


class Machine(NamedTuple):
    architecture: str
    multiprocessors: int

    @classmethod
    def of(cls, architecture: str | None, multiprocessors: int | None = None) -> "Machine":
        """A CPU runs Hopper's tiles. The multiprocessors decide grids, and never a key."""
        return cls(architecture or "sm_90", multiprocessors or configs.HOPPER_MULTIPROCESSORS)


class Named(str):
    """Stands for one of a plan's arrays among a launch's arguments."""


class Step(NamedTuple):
    launcher: Launcher
    args: tuple[Any, ...]

    def arguments(self, arrays: dict[str, Any]) -> list[Any]:
        return [arrays[arg] if type(arg) is Named else arg for arg in self.args]


class Sorting(NamedTuple):
    """The size of a routing's tables."""

    routes: int
    rows: int
    """The slots in a block."""
    blocks: int

    @classmethod
    def of(cls, routes: int, experts: int) -> "Sorting":
        rows = configs.block_rows(routes, experts)
        # Each bucket in use may waste all but one slot of a block.
        return cls(routes, rows, (routes + min(routes, experts + 1) * (rows - 1)) // rows)

    @property
    def slots(self) -> int:
        return self.blocks * self.rows

    @property
    def table_sizes(self) -> tuple[int, int, int]:
        return self.slots, self.blocks + 1, self.routes


@dataclass
class Plan:
    machine: Machine
    sorting: Sorting
    arrays: dict[str, ArraySpec] = field(default_factory=dict)
    """How the kernels see each array. Whichever the caller does not bring is allocated."""
    dtypes: dict[str, str] = field(default_factory=dict)
    workspaces: list[str] = field(default_factory=list)
    """The arrays that the caller never sees."""
    steps: list[Step] = field(default_factory=list)

    def array(self, name: str, spec: Spec | str, *shape: int) -> Named:
        self.arrays[name] = spec.array(*shape) if isinstance(spec, Spec) else ArraySpec(shape, spec)
        self.dtypes[name] = dtypes.require(name, self.arrays[name].dtype)
        return Named(name)

    def workspace(self, name: str, dtype: str, *shape: int) -> Named:
        self.workspaces += [name] * (name not in self.workspaces)
        return self.array(name, dtype, *shape)

    def launch(
        self, kernel: TileKernel, grid: tuple[int, ...], *args: Any, early: bool = True
    ) -> None:
        launcher = Launcher(kernel, (*grid, 1, 1)[:3], None, early)  # type: ignore[arg-type]
        self.steps.append(Step(launcher, args))

    def specializations(self) -> list[Specialization]:
        return [
            step.launcher._kernel._family.get(step.launcher.key(*step.arguments(self.arrays)))
            for step in self.steps
        ]


@dataclass(frozen=True)
class MoeOperation(Operation):
    top_k: int
    experts: int
    has_routing: ClassVar[bool] = True

    @abstractmethod
    def _fill(self, plan: Plan, tokens: int) -> None: ...

    def specializations(self, architecture: str | None, tokens: range) -> list[Specialization]:
        found: dict[Specialization, None] = {}

        def at(count: int) -> list[Any]:
            needed = plan(self, count, Machine.of(architecture)).specializations()
            found.update(dict.fromkeys(needed))
            return [configs.tier(count * self.top_k, self.experts), *needed]

        _visit_steps(at, tokens[0], at(tokens[0]), tokens[-1], at(tokens[-1]))
        return list(found)


@lru_cache(4096)
def plan(operation: MoeOperation, tokens: int, machine: Machine) -> Plan:
    result = Plan(machine, Sorting.of(tokens * operation.top_k, operation.experts))
    if operation.has_routing:
        for name, size in zip(TABLES, result.sorting.table_sizes, strict=True):
            result.array(name, "int32", size)
    operation._fill(result, tokens)
    return result if tokens else replace(result, steps=[])


def tall_grid(columns: int, rows: int, per_block: int) -> tuple[int, int, int]:
    """One side of a grid is too short for the rows, so they take two. See `row_group`."""
    groups = -(-rows // per_block)
    return columns, min(groups, LARGEST_GRID_SIDE), -(-groups // LARGEST_GRID_SIDE)


def _visit_steps(
    function: Callable[[int], Any], low: int, at_low: Any, high: int, at_high: Any
) -> None:
    """Calls a step function on each of its steps. No value may come back after it has gone."""
    if at_low != at_high and high - low > 1:
        middle = (low + high) // 2
        at_middle = function(middle)
        _visit_steps(function, low, at_low, middle, at_middle)
        _visit_steps(function, middle, at_middle, high, at_high)
