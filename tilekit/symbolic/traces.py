"""What one call computed, assumed and did."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple


class UntraceableError(Exception):
    """The call does something that a trace cannot repeat, so it stays on the general path."""


@dataclass(eq=False, slots=True)
class Node:
    """An expression or a statement. Equal expressions are one node."""

    template: str
    """Source, with a `{}` or a `{0}` for each operand. It is empty for a constant object."""
    operands: tuple["Node", ...] = ()
    constant: Any = None
    is_late: bool = False
    """It is an effect, or needs the result of one, so it comes after all the guards."""


class Guard(NamedTuple):
    failure: Node
    """True for a call that the trace does not suit."""
    pinned: Node | None = None
    """The value that the guard fixes. Calls that fail are sorted by it, in one lookup."""


class Trace:
    def __init__(self, shared: dict[Any, Node]) -> None:
        """Traces that share their nodes can compare their guards."""
        self._shared = shared
        self.steps: dict[Node | Guard, None] = {}
        """In the order in which the call first came to them."""
        self.effects: dict[Node, bool] = {}
        """Whether each is a statement."""
        self.sizes: dict[Node, None] = {}
        """Shapes, strides and counts. What follows from them alone is worth remembering."""
        self.pinned: set[Node] = set()
        self.origins: dict[int, tuple[Node, Any, Any]] = {}
        """By id: the node and the object that a container of Symbols stands for, and itself."""
        self.watched: list[Guard] = []
        """If one of these fails, the trace is out of date for every call."""

    def node(self, template: str, *operands: Node) -> Node:
        if any(operand.is_late for operand in operands):
            node = Node(template, operands, is_late=True)
        elif not (node := self._shared.get(key := (template, operands))):  # type: ignore[assignment]
            node = self._shared[key] = Node(template, operands)
        self.steps[node] = None
        return node

    def constant(self, value: Any) -> Node:
        if (
            value is None
            or type(value) in (bool, int, str)
            or (type(value) is float and math.isfinite(value))
        ):
            return self.node(repr(value).replace("{", "{{").replace("}", "}}"))
        node = self._shared.setdefault(id(value), Node("", constant=value))
        self.steps[node] = None
        return node

    def effect(self, template: str, operands: Sequence[Node], is_statement: bool) -> Node:
        node = Node(template, tuple(operands), is_late=True)
        self.steps[node], self.effects[node] = None, is_statement
        return node

    def guard(self, failure: Node, pinned: Node | None = None) -> None:
        if failure.is_late:
            raise UntraceableError("A decision depends on the result of an effect.")
        self.steps[Guard(failure, pinned)] = None

    def watch(self, failure: Node) -> None:
        self.watched += [Guard(failure)] * (Guard(failure) not in self.watched)


active = ContextVar[Trace | None]("tilekit.trace", default=None)


def is_recording() -> bool:
    return active.get() is not None
