"""A MoE call's launches as data. Nothing here launches or allocates."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

from ..arrays import ArraySpec, dtypes
from ..core.backend import LARGEST_GRID_SIDE, Backend
from ..core.specialization import Specialization
from ..kernel import TileKernel, kernel_of
from ..launching import Kernel
from ..serving.operations import Choices, Operation, Spec
from . import tuned
from .configs import GemmConfig, Tiles
from .sorting import Sorting, tier
from .tiles import HOPPER_MULTIPROCESSORS
from .tuned import Chosen


class Machine(NamedTuple):
    architecture: str
    multiprocessors: int
    tuned: frozenset[tuple[str, Tiles]]

    @classmethod
    def of(
        cls,
        architecture: str | None,
        multiprocessors: int | None = None,
        gpu: str | None = None,
        chosen: Chosen | None = None,
    ) -> "Machine":
        """A CPU runs Hopper's tiles. The multiprocessors decide grids, and never a key."""
        architecture = architecture or "sm_90"
        table = tuned.table(tuned.known() if chosen is None else chosen, architecture, gpu)
        return cls(architecture, multiprocessors or HOPPER_MULTIPROCESSORS, table)

    @classmethod
    def at(cls, backend: Backend) -> "Machine":
        return cls.of(backend.target.architecture, backend.multiprocessors(), backend.gpu_name())


class Named(str):
    """Stands for one of a plan's arrays among a launch's arguments."""


class Step(NamedTuple):
    kernel: Kernel
    grid: Any
    early: bool
    args: tuple[Any, ...]

    def arguments(self, arrays: dict[str, Any]) -> list[Any]:
        return [arrays[arg] if type(arg) is Named else arg for arg in self.args]


class Gemm(NamedTuple):
    """What tuning needs to know of a step that is a GEMM."""

    key: str
    arrays: tuple[Named | None, ...]
    config: GemmConfig
    tiles: Tiles
    is_fp8: bool
    blocks: int
    """It multiplies at most so many."""


@dataclass
class Plan:
    machine: Machine
    sorting: Sorting
    experts: int
    arrays: dict[str, ArraySpec] = field(default_factory=dict)
    """How the kernels see each array. Whichever the caller does not bring is allocated."""
    dtypes: dict[str, str] = field(default_factory=dict)
    workspaces: list[str] = field(default_factory=list)
    """The arrays that the caller never sees."""
    steps: list[Step] = field(default_factory=list)
    gemms: list[Gemm] = field(default_factory=list)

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
        self.steps.append(Step(kernel_of(kernel), (*grid, 1, 1)[:3], early, args))

    def specializations(self) -> list[Specialization]:
        return [
            step.kernel.describe(step.grid, None, tuple(step.arguments(self.arrays))).specialization
            for step in self.steps
        ]


@dataclass(frozen=True)
class MoeOperation(Operation):
    top_k: int
    experts: int
    has_routing: ClassVar[bool] = True

    @abstractmethod
    def _fill(self, plan: Plan, tokens: int) -> None: ...

    def specializations(
        self, architecture: str | None, tokens: range, chosen: Choices | None = None
    ) -> list[Specialization]:
        found: dict[Specialization, None] = {}

        def at(machine: Machine, count: int) -> list[Any]:
            needed = plan(self, count, machine).specializations()
            found.update(dict.fromkeys(needed))
            return [tier(count * self.top_k, self.experts), *needed]

        own = tuned.known() if chosen is None else tuned.among(chosen)
        gpus = None, *(choice.gpu for _, choice in own)
        for machine in dict.fromkeys(Machine.of(architecture, None, gpu, own) for gpu in gpus):
            visit, first, last = partial(at, machine), tokens[0], tokens[-1]
            _visit_steps(visit, first, visit(first), last, visit(last))
        return list(found)


@lru_cache(4096)
def plan(operation: MoeOperation, tokens: int, machine: Machine) -> Plan:
    result = Plan(
        machine, Sorting.of(tokens * operation.top_k, operation.experts), operation.experts
    )
    if operation.has_routing:
        for name, size in result.sorting.table_sizes.items():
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
