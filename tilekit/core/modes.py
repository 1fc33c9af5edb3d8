"""The `with` blocks and environment variables that change how launches run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from ..errors import ArgumentError

BACKENDS = ("reference", "cuda")
TARGETS = tuple(f"sm_{n}" for n in (80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121))

MakeObserver = Callable[[], Any]
"""Gives the interpreter an Observer for one launch."""


@dataclass(frozen=True)
class Modes:
    backend: str | None = None
    target: str | None = None
    seed: int | None = None
    sanitizer: MakeObserver | None = None
    observers: tuple[MakeObserver, ...] = ()
    finite_padding: bool = False
    dry: bool = False
    """Launches do nothing, while torch traces shapes through a custom op."""


DEFAULT = Modes()
current = ContextVar("tilekit.modes", default=DEFAULT)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    token = current.set(replace(current.get(), **changes))
    try:
        yield
    finally:
        current.reset(token)


def observing(make_observer: MakeObserver) -> AbstractContextManager[None]:
    return changed(observers=(*current.get().observers, make_observer))


def check_target(target: str) -> str:
    if target not in TARGETS:
        raise ArgumentError(f"`target` is {target!r}. Choose one of {', '.join(TARGETS)}.")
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


def schedule(seed: int | None) -> AbstractContextManager[None]:
    """Has the reference backend run blocks in an order drawn from `seed`."""
    if seed is not None and (type(seed) is not int or seed < 0):
        raise ArgumentError(f"`seed` is {seed!r}. Pass a non-negative int, or None.")
    return changed(seed=seed)
