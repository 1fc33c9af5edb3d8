"""The compiled forms of a kernel, each made once."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from tilekit_reference import VERSION

from .. import symbolic
from ..compiler import frontend, sources, tileiras
from ..errors import RecompileError
from ..support import caller
from ..support.locks import fork_safe_lock
from . import freezing
from .keys import ArrayKey, CacheKey, admits, details, leaves_of
from .parameters import Parameters
from .signature import signature


@dataclass
class Counters:
    compiles: int = 0
    """Specializations built, for either backend."""
    hits: int = 0
    """Launches that found their specialization in memory."""
    cache_hits: int = 0
    """Specializations read from the persistent cache."""
    compile_seconds: float = 0.0


totals = Counters()
installed = [0]
"""Grows whenever a specialization becomes warm."""
_counting = fork_safe_lock()


def counters() -> Counters:
    """A snapshot of this process's totals."""
    return replace(totals)


class Target(NamedTuple):
    """What code is compiled for. The reference backend needs no architecture."""

    backend: str
    architecture: str | None

    @property
    def can_compile(self) -> bool:
        return self.backend != "cuda" or tileiras.is_installed()


class Code(Protocol):
    """A specialization in the form that one backend runs."""

    key: CacheKey
    written: frozenset[int]
    """Positions, among the flat parameters, of the pointers that may be written."""
    from_cache: bool


C = TypeVar("C", bound=Code)
Compile = Callable[["Specialization"], Code]


class Specialization:
    def __init__(self, family: "Family", key: CacheKey) -> None:
        self.family, self.key = family, key
        self.built: dict[Target, Any] = {}
        self._locks: dict[tuple[int, Target], threading.Lock] = {}
        """By process too: a lock that a forked child inherits may be held for ever."""

    def export(
        self, version: str = VERSION, architecture: str | None = None, with_lines: bool = True
    ) -> bytes:
        key, options = self.key, details(self.key).options
        bytecode = frontend.export(
            self.family.function, options, signature(key), version, architecture, with_lines
        )
        if version != VERSION or all(leaf.shape for _, leaf in leaves_of(key, ArrayKey)):
            return bytecode
        with frontend.exclusive:
            from tilekit_reference.ir.bytecode.rank_zero import mend_rank_zero
        return mend_rank_zero(bytecode)

    def build(self, target: Target, compile: Compile) -> Any:
        with self._locks.setdefault((os.getpid(), target), threading.Lock()):
            if target not in self.built:
                self.install(target, self.compiled(compile))
        return self.built[target]

    def compiled(self, compile: Callable[["Specialization"], C]) -> C:
        """New code, counted and not kept."""
        started, code = time.perf_counter(), compile(self)
        seconds = time.perf_counter() - started
        with _counting:
            totals.cache_hits += code.from_cache
            totals.compiles += not code.from_cache
            totals.compile_seconds += seconds * (not code.from_cache)
        return code

    def install(self, target: Target, code: Code) -> None:
        self.built.setdefault(target, code)
        self.family.ready[self.key] = self
        installed[0] += 1


class Family:
    """One function's specializations, whatever their compile options."""

    living: ClassVar["WeakValueDictionary[int, Family]"] = WeakValueDictionary()

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, listed: bool = True
    ) -> None:
        """One that is not `listed` is in no manifest."""
        self.function, self.parameters = function, parameters
        sources.remember(function)
        self.is_plain_cutile = False
        """Whether it stands in for a kernel that was given to ct.launch."""
        self.ready: dict[CacheKey, Specialization] = {}
        self._known: dict[CacheKey, Specialization] = {}
        self._substitutes: dict[tuple[CacheKey, Target], Specialization] = {}
        """Where no compile is possible or allowed: the warm specialization that serves a key."""
        self.optional: set[CacheKey] = set()
        """The keys that are warm only so that tuning can try them."""
        if listed:
            self.living[id(self)] = self

    def get(self, key: CacheKey) -> Specialization:
        return self._known.get(key) or self._known.setdefault(key, Specialization(self, key))

    def code_for(self, key: CacheKey, target: Target, compile: Compile) -> Any:
        """The code that a launch runs. It is compiled now if that is allowed."""
        self.optional.discard(key)
        if code := self.loaded(key, target):
            totals.hits += 1
            return code
        if freezing.blocks:
            self._refuse_while_frozen(key, target)
        return self.get(key).build(target, compile)

    def loaded(self, key: CacheKey, target: Target) -> Any:
        """The code that a launch would run with no compile, or None."""
        if (own := self.ready.get(key)) and target in own.built:
            return own.built[target]
        if not freezing.blocks and target.can_compile:
            return None
        if (key, target) not in self._substitutes:
            if not (fits := [s for s in self._warm(target) if admits(s.key, key)]):
                return None
            self._substitutes[key, target] = _nearest(fits, key)
        return self._substitutes[key, target].built[target]

    def warm_code(self, key: CacheKey, target: Target) -> Any:
        """For a trace: the code that a launch with this key has just run."""
        if key in self.ready and target in self.ready[key].built:
            return self.ready[key].built[target]
        symbolic.watch(installed)  # which may bring the key its own code
        substitute = self._substitutes.get((key, target))
        if not (substitute and (not target.can_compile or freezing.is_frozen())):
            raise symbolic.UntraceableError("The key is not warm.")
        return substitute.built[target]

    def _warm(self, target: Target) -> list[Specialization]:
        return [own for own in list(self.ready.values()) if target in own.built]

    def _refuse_while_frozen(self, key: CacheKey, target: Target) -> None:
        message = (
            f"Kernel {key.kernel} would compile for the {target.backend} backend while frozen.\n"
        )
        if warm := self._warm(target):
            message += f"From the nearest warm key:\n{_nearest(warm, key).key.diff(key)}\n"
        else:
            message += "It has no warm specialization there.\n"
        message += f"Warm this key before freezing: {key}"
        if not freezing.only_warns():
            raise RecompileError(message)
        caller.warn(message, every_time=True)


def _nearest(among: list[Specialization], key: CacheKey) -> Specialization:
    return min(among, key=lambda other: len(other.key.diff(key).splitlines()))
