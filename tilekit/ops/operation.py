"""Operation: a checked call of one of tilekit's own libraries, without its arrays.

Manifests store operations and not their kernels, so the release that loads one plans it again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, ClassVar

from .. import symbolic
from ..core.backend import Backend
from ..core.specialization import Specialization
from .plan import Choices, Machine, Plan

BY_NAME: dict[str, type["Operation"]] = {}
recorded: dict["Operation", set[range]] = {}
"""Those that this process has run or warmed, with the token counts of each."""


class Operation(ABC):
    """A subclass is a frozen dataclass of JSON's scalars, tuples and other such dataclasses.

    Its name and its fields are stored, so a new field needs a default, and any other change needs
    a new version of the manifest.
    """

    name: ClassVar[str]
    """Begins with the subpackage that defines it."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            BY_NAME[cls.name] = cls

    @abstractmethod
    def fill(self, plan: Any, tokens: int) -> None:
        """Adds the arrays and the launches. `tokens` may be a Symbol, so never hash it."""

    def empty_plan(self, tokens: int, machine: Machine) -> Plan:
        return Plan(machine)

    def choices(self, among: Choices | None = None) -> Choices:
        """The tuning choices that its plans depend on, by default among this process's."""
        return ()

    def tier(self, tokens: int) -> Any:
        """Within one tier, a specialization serves one unbroken range of token counts."""
        return None

    def machine(self, backend: Backend) -> Machine:
        facts = backend.target.architecture, backend.multiprocessors(), backend.gpu_name()
        return Machine.of(*facts, self.choices())

    def plan(self, tokens: int, machine: Machine) -> Plan:
        return (_planned if symbolic.is_recording() else _kept_plans)(self, tokens, machine)

    def note_use(self, tokens: range) -> None:
        """Puts it in the manifests that this process saves."""
        recorded.setdefault(self, set()).add(tokens)

    def specializations(
        self, architecture: str | None, tokens: range, among: Choices | None = None
    ) -> list[Specialization]:
        """What the call needs at these token counts, on any GPU of the architecture."""
        found: dict[Specialization, None] = {}

        def at(machine: Machine, count: int) -> list[Any]:
            needed = [own.specialization for own in self.plan(count, machine).without_storage()]
            found.update(dict.fromkeys(needed))
            return [self.tier(count), *needed]

        chosen = list(self.choices(among))
        gpus = None, *(choice.gpu for _, choice in chosen)
        for machine in dict.fromkeys(Machine.of(architecture, None, gpu, chosen) for gpu in gpus):
            visit, first, last = partial(at, machine), tokens[0], tokens[-1]
            _visit_steps(visit, first, visit(first), last, visit(last))
        return list(found)


def _planned(operation: Operation, tokens: int, machine: Machine) -> Plan:
    operation.fill(plan := operation.empty_plan(tokens, machine), tokens)
    if not tokens:
        plan.steps.clear()
    return plan


_kept_plans = lru_cache(256)(_planned)


def _visit_steps(
    function: Callable[[int], Any], low: int, at_low: Any, high: int, at_high: Any
) -> None:
    """Calls a step function on each of its steps. No value may come back after it has gone."""
    if at_low != at_high and high - low > 1:
        middle = (low + high) // 2
        at_middle = function(middle)
        _visit_steps(function, low, at_low, middle, at_middle)
        _visit_steps(function, middle, at_middle, high, at_high)
