"""The operations that take a routing, and their plans."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...ops.operation import Operation
from ...ops.plan import Choices, Machine, Plan
from ..common.configs import GemmConfig, Tiles
from ..common.sorting import Sorting, tier
from ..formats import Format
from ..tiles import stored
from ..tiles.problem import Problem


class Gemm(NamedTuple):
    """What tuning needs to know of a step that is a GEMM."""

    problem: Problem
    arrays: tuple[Any, ...]
    format: Format
    config: GemmConfig
    tiles: Tiles
    blocks: int
    """It multiplies at most so many."""


@dataclass(kw_only=True)
class RoutedPlan(Plan):
    sorting: Sorting
    experts: int
    gemms: list[Gemm] = field(default_factory=list)


@dataclass(frozen=True)
class RoutedOperation(Operation):
    top_k: int
    experts: int

    def empty_plan(self, tokens: int, machine: Machine) -> RoutedPlan:
        sorting = Sorting.of(tokens * self.top_k, self.experts)
        plan = RoutedPlan(machine, sorting=sorting, experts=self.experts)
        for name, size in sorting.table_sizes.items():
            plan.array(name, "int32", size)
        return plan

    def choices(self, among: Choices | None = None) -> Choices:
        return stored.known() if among is None else stored.among(among)

    def tier(self, tokens: int) -> tuple[int, ...]:
        return tier(tokens * self.top_k, self.experts)
