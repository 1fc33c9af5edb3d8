"""The `with` blocks and environment variables that change how launches run."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from .. import symbolic
from ..arrays import torch_state
from ..errors import ArgumentError

BACKENDS = ("reference", "cuda")
TARGETS = tuple(f"sm_{n}" for n in (80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121))
MEASURED = ("sm_90",)
"""The architectures whose tensor cores are known bit for bit."""
# os.environ.get takes a microsecond to find that a variable is unset.
_environment = os.environ._data.get  # type: ignore[attr-defined]
_VARIABLE, _CUDA = os.environ.encodekey("TILEKIT_BACKEND"), os.environ.encodevalue("cuda")

MakeObserver = Callable[[], Any]
"""Gives the interpreter an Observer for one launch."""
Listener = Callable[[Callable[..., Any], Any, Any], None]
"""Is called when a reference launch ends or fails, with the function, the key and the Trail."""


class DryRun(ABC):
    """Takes the place of every launch of its thread. The classes that it is given are above it."""

    only_finds_shapes = False
    """Sizes may be torch's symbolic ones, and nothing may be compiled."""

    @abstractmethod
    def launch(self, launchable: Any, grid: Any, stream: Any, passed: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def operation(self, request: Any, plan: Any, device: int, stream: Any) -> None:
        """A call of one of tilekit's own libraries."""

    @abstractmethod
    def function(self, tuner: Any, passed: tuple[Any, ...]) -> Any:
        """A call of an autotuned function. Returns its result."""


@dataclass(frozen=True)
class Modes:
    backend: str | None = None
    target: str | None = None
    seed: int | None = None
    sanitizer: MakeObserver | None = None
    observers: tuple[MakeObserver, ...] = ()
    orders: int = 0
    """How many other orders of blocks a sanitized launch is repeated in, on copies."""
    listeners: tuple[Listener, ...] = ()
    padding: str | None = None
    """The user's choice of what undetermined padding reads as."""
    finite_padding: bool = False
    """Without such a choice it is huge, not NaN."""
    exact_mma: str | None = None
    """The architecture whose matrix products the reference backend follows bit for bit."""
    is_unwatched: bool = False
    """tilekit makes the launch for itself, so the user's checks and reports leave it out."""
    dry: DryRun | None = None
    submit: Callable[[Any], None] | None = None
    """It is given each Launch to run, while a function is tried out."""


DEFAULT = Modes()
current = ContextVar("tilekit.modes", default=DEFAULT)
hooks: list[Callable[[Any, Callable[[], None]], None]] = []
"""Each is called in place of every launch of every thread, with the Launch and the function that
runs it. While there is one, no launch takes the warm path."""


@contextmanager
def hooked(hook: Callable[[Any, Callable[[], None]], None]) -> Iterator[None]:
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    token = current.set(replace(current.get(), **changes))
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def dry_run(dry: DryRun | None) -> Iterator[None]:
    token = torch_state.accepts_fakes.set(bool(dry and not dry.only_finds_shapes))
    try:
        with changed(dry=dry, submit=None):
            yield
    finally:
        torch_state.accepts_fakes.reset(token)


_shared: list[Modes] = []


@contextmanager
def shared(**changes: Any) -> Iterator[None]:
    """Has the reference backend check or watch the launches of every thread."""
    _shared.append(mode := Modes(**changes))
    try:
        yield
    finally:
        _shared[:] = [other for other in _shared if other is not mode]


def effective() -> Modes:
    """This thread's modes. Where it has made no choice, the latest shared one holds."""
    if (mode := current.get()).is_unwatched:
        return Modes(mode.backend, is_unwatched=True)
    for other in reversed(_shared[:]):
        is_paused = os.environ.get("TILEKIT_SANITIZE") in ("", "0")  # as one test may ask
        checker = mode if mode.sanitizer or is_paused else other
        mode = replace(
            mode,
            target=mode.target or other.target,
            sanitizer=checker.sanitizer,
            orders=checker.orders,
            observers=other.observers + mode.observers,
            listeners=other.listeners + mode.listeners,
            padding=mode.padding or other.padding,
            exact_mma=mode.exact_mma or other.exact_mma,
        )
    return mode


def is_sanitizing() -> bool:
    mode, is_asked = effective(), os.environ.get("TILEKIT_SANITIZE", "0") not in ("", "0")
    return bool(mode.sanitizer) or (is_asked and not mode.is_unwatched)


def observing(make_observer: MakeObserver) -> AbstractContextManager[None]:
    return changed(observers=(*current.get().observers, make_observer))


def check_target(target: str, what: str = "`target`") -> str:
    if target not in TARGETS:
        raise ArgumentError(f"{what} is {target!r}. Choose one of {', '.join(TARGETS)}.")
    return target


def _check_backend(what: str, name: str) -> str:
    if name not in BACKENDS:
        raise ArgumentError(f"{what} is {name!r}. Choose 'reference' or 'cuda'.")
    return name


def backend(name: str, target: str | None = None) -> AbstractContextManager[None]:
    """Runs this thread's launches on one backend, copying arrays there and back as needed."""
    _check_backend("The backend", name)
    return changed(backend=name, target=None if target is None else check_target(target))


def forced_backend() -> str | None:
    if name := current.get().backend:
        return name
    name = os.environ.get("TILEKIT_BACKEND")
    return _check_backend("TILEKIT_BACKEND", name) if name else None


def are_default() -> bool:
    """Whether no mode, hook or variable changes a launch of arrays that are on a GPU."""
    holds = current.get() is DEFAULT and not hooks and _environment(_VARIABLE, _CUDA) == _CUDA
    source = "{0}.get() is {1} and not {2} and {3}({4}, {5}) == {5}"
    return symbolic.assume(holds, source, current, DEFAULT, hooks, _environment, _VARIABLE, _CUDA)


def schedule(seed: int | None) -> AbstractContextManager[None]:
    """Has the reference backend run blocks in an order drawn from `seed`."""
    if seed is not None and (type(seed) is not int or seed < 0):
        raise ArgumentError(f"`seed` is {seed!r}. Pass a non-negative int, or None.")
    return changed(seed=seed)


def check_measured(what: str, architecture: str) -> str:
    if architecture not in MEASURED:
        raise ArgumentError(
            f"{what} is {architecture!r}, whose tensor cores have not been measured. Choose"
            f" {' or '.join(map(repr, MEASURED))}."
        )
    return architecture


def exact_mma(architecture: str) -> AbstractContextManager[None]:
    """Has the reference backend give the bits of that GPU's matrix products, in this thread."""
    return changed(exact_mma=check_measured("`architecture`", architecture))
