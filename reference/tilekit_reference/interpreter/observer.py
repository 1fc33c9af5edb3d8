"""The hooks through which the sanitizer, tracer and recorders watch a launch."""

from collections.abc import Sequence

from ..ir import Op
from ..ir.elements import Array
from .group import Group, Launch
from .plan import Plan


class Observer:
    looks_at_unused_results = True
    """Without such an observer, an atomic whose result nothing uses does not compute it."""
    keeps_notes = False
    """Whether `group.notes[self]` exists. Notes follow their values through branches and loops."""

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        """`written` holds the addresses of the buffers that the kernel may write."""

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        """An op is about to run."""

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        """An op has run."""

    def branch(self, op: Op, group: Group, condition: int) -> None:
        """The value in slot `condition` is about to steer `op`."""

    def finish(self) -> None:
        """Every block has returned."""
