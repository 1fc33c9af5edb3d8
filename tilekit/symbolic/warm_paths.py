"""A function with the traces that it has learnt, as a tree."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from .source import FAILED, Source, Stage, Trunk
from .traces import Guard, Node, Trace, active
from .values import effect, node_of, wrap

_MOST_NODES, _DEEPEST = 200_000, 100
"""Past either, a warm path learns no more, and new kinds of calls stay on the general path."""
_KEPT_SIZES = 64
_compile = lru_cache(256)(partial(compile, filename="<string>", mode="exec"))


class WarmPath:
    """`call` does what `general` does. A call that fails a guard of one trace goes on to the trace
    that was learnt at that guard, or else to `general`, and is traced in turn.

    `general` returns its result and whether to learn from the call. `record` then takes Symbols for
    the same arguments, adds the effects to the trace, and returns the result.
    """

    call: Callable[..., Any]

    def __init__(self, general: Callable[..., tuple[Any, Any]], record: Callable[..., Any]) -> None:
        self._general, self._record, self._learning = general, record, threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._scopes: list[dict[str, Any]] = []
        self.call = partial(self.miss, None, None)

    def close(self) -> None:
        """Lets go of all that the traces refer to, which would else wait for the collector."""
        for scope in (*self._scopes, vars(self)):
            scope.clear()

    def learn(self) -> None:
        """Traces a function of no arguments before its first call."""
        self._learn(None, None, ())

    def miss(self, exits: "_Exits | None", exit: Any, *inputs: Any) -> Any:
        result, is_worth_learning = self._general(*inputs)
        # While one thread learns, the others need not wait.
        if is_worth_learning and self._learning.acquire(blocking=False):
            try:
                if exits and exits.is_out_of_date(exit):
                    self.forget()
                    exits = None
                if len(self._nodes) < _MOST_NODES and not (exits and exits.depth > _DEEPEST):
                    self._learn(exits, exit, inputs)
            finally:
                self._learning.release()
        return result

    def _learn(self, exits: "_Exits | None", exit: Any, inputs: tuple[Any, ...]) -> None:
        trace = Trace(self._nodes)
        token, names = active.set(trace), [trace.node(f"a{i}") for i in range(len(inputs))]
        try:
            pairs = zip(names, inputs, strict=True)
            value = self._record(*(wrap(*pair, is_input=True) for pair in pairs))
            result = node_of(None if value is None else effect("{}", value, example=True))
        except Exception:  # Calls that get as far as this one did are not traced again.
            trace.effects.clear()
            call = "{}(" + ", ".join(name.template for name in names) + ")[0]"
            result = node_of(effect(call, self._general, example=True))
        finally:
            active.reset(token)
        passed, trunk = (exits.passed(exit), exits.trunk_at(exit)) if exits else (set(), None)
        source = Source(trace, names, result, passed, trunk)
        exec(_compile(source.text), scope := source.scope)
        kept = exits.kept if exits and trunk else lru_cache(_KEPT_SIZES)(scope["from_sizes"])
        depth = exits.depth + 1 if exits else 0
        self._scopes.append(scope)
        scope["kept"] = kept
        scope["exits"] = _Exits(self, source, trace.watched, passed, kept, len(inputs), depth)
        if exits:
            exits.traces[exit] = scope["from_sizes" if trunk else "warm"]
            kept.cache_clear()
        else:
            self.call = scope["warm"]


class _Exits:
    """Where calls go that leave a trace: by a guard's index, with its value if it pins one."""

    def __init__(
        self,
        path: WarmPath,
        source: Source,
        watched: list[Guard],
        passed: set[Guard],
        kept: Any,
        arity: int,
        depth: int,
    ) -> None:
        self._path, self._watched, self._passed, self._arity = path, watched, passed, arity
        self._guards, self._trunk = source.guards, source.trunk
        self._stages = [source.stages[guard] for guard in source.guards]
        self.kept, self.depth = kept, depth
        self.traces: dict[Any, Callable[..., Any]] = {}

    def __getitem__(self, exit: Any) -> Callable[..., Any]:
        return self.traces.get(exit) or partial(self._path.miss, self, exit)

    def from_sizes(self, exit: Any, *sizes: Any) -> tuple[Callable[..., Any], Any]:
        if branch := self.traces.get(exit):
            return branch(*sizes)
        return (lambda *given: self._path.miss(self, exit, *given[: self._arity])), None

    def is_out_of_date(self, exit: Any) -> bool:
        return exit != FAILED and self._guards[_index(exit)] in self._watched

    def passed(self, exit: Any) -> set[Guard]:
        """The guards that a call has passed on its way to an exit."""
        return self._passed | {*self._guards[: max(_index(exit), 0)]}

    def trunk_at(self, exit: Any) -> Trunk | None:
        is_branch = exit != FAILED and self._stages[_index(exit)] is Stage.SIZES
        return self._trunk if is_branch else None


def _index(exit: Any) -> int:
    return exit[0] if type(exit) is tuple else exit
