"""The compiled forms of a kernel, each made once."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from tilekit_reference import VERSION

from . import frontend, jit_cache, modes
from .errors import CompilerError, RecompileError
from .gpu import tileiras
from .keys import CacheKey
from .parameters import Parameters

if TYPE_CHECKING:
    from tilekit_reference.program import Program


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
_counting = threading.Lock()


def counters() -> Counters:
    """A snapshot of this process's totals."""
    return replace(totals)


Target = tuple[str, str | None]
"""A backend and an architecture."""


class Specialization:
    def __init__(self, family: "Family", key: CacheKey) -> None:
        self.family, self.key, self.starts_early = family, key, family.starts_early(key)
        self.built: dict[Target, Any] = {}
        """A Program for the reference backend, a cubin for the GPU."""
        self.loaded: dict[int, Any] = {}
        """By device: the driver's handle."""
        self._locks: dict[Target, threading.Lock] = {}
        self._analysis: Program | None = None

    def export(self, version: str, architecture: str | None, **options: Any) -> bytes:
        family = self.family
        return frontend.export(
            family.function, family.parameters, self.key, version, architecture, **options
        )

    def build(self, target: Target) -> Any:
        with self._locks.setdefault(target, threading.Lock()):
            if target not in self.built:
                started, (backend, architecture) = time.perf_counter(), target
                if backend == "reference":
                    code, compiled = self._program(architecture), True
                else:
                    assert architecture is not None
                    code, compiled = self._cubin(architecture)
                with _counting:
                    totals.compiles += compiled
                    totals.cache_hits += not compiled
                    totals.compile_seconds += compiled * (time.perf_counter() - started)
                self.install(target, code)
        return self.built[target]

    def install(self, target: Target, code: Any) -> None:
        self.built.setdefault(target, code)
        self.family.ready[self.key] = self

    def written(self) -> set[int]:
        """Positions, among the flattened parameters, of the pointers that may be written."""
        self._analysis = self._analysis or self._program(None)
        return self._analysis.written

    def _program(self, architecture: str | None) -> "Program":
        from tilekit_reference.program import Program

        bytecode = self.export(VERSION, architecture)
        return Program(bytecode, self.key.kernel)

    def _cubin(self, architecture: str) -> tuple[Any, bool]:
        compiler = tileiras.find()
        compiler.require(architecture)
        bytecode = self.export(compiler.bytecode_version, architecture)
        level = frontend.opt_level(self.key, architecture)
        try:
            return jit_cache._fetch(
                bytecode,
                {
                    "kernel": self.key.kernel,
                    "architecture": architecture,
                    "opt_level": level,
                    "compiler": compiler.version_text,
                },
                lambda: compiler.compile(bytecode, architecture, level),
            )
        except CompilerError as error:
            raise CompilerError(
                f"Compiling kernel {self.key.kernel} for {architecture} failed.\nkey: {self.key}\n"
                f"compiler: {compiler.path} (version {compiler.version})\n{error}"
            ) from None


class Family:
    """One function's specializations, whatever their compile options."""

    living: ClassVar["WeakValueDictionary[int, Family]"] = WeakValueDictionary()

    def __init__(self, function: Callable[..., Any], parameters: Parameters) -> None:
        self.function, self.parameters = function, parameters
        self.starts_early: Callable[[CacheKey], bool] = lambda key: False
        """Whether the code begins with ct.grid_dependency_control_wait, so that it may be launched
        before the kernel ahead of it has ended."""
        self.ready: dict[CacheKey, Specialization] = {}
        self._known: dict[CacheKey, Specialization] = {}
        self.living[id(self)] = self

    def get(self, key: CacheKey) -> Specialization:
        return self._known.get(key) or self._known.setdefault(key, Specialization(self, key))

    def for_launch(
        self, key: CacheKey, target: Target, before_compile: Callable[[], None] | None = None
    ) -> Specialization:
        """A specialization that is built for the target, by compiling if that is allowed."""
        found = self.ready.get(key)
        if found is None or target not in found.built:
            found = self._while_frozen(key, target) if modes.freezes else None
        if found is not None:
            totals.hits += 1
            return found
        if before_compile:
            before_compile()
        found = self.get(key)
        found.build(target)
        return found

    def _while_frozen(self, key: CacheKey, target: Target) -> Specialization | None:
        def distance(candidate: Specialization) -> int:
            return len(candidate.key.diff(key).splitlines())

        warm = sorted((s for s in list(self.ready.values()) if target in s.built), key=distance)
        for candidate in warm:
            if candidate.key._admits(key):
                return candidate
        message = f"Kernel {key.kernel} would compile for the {target[0]} backend while frozen.\n"
        if warm:
            message += f"From the nearest warm key:\n{warm[0].key.diff(key)}\n"
        else:
            message += "It has no warm specialization there.\n"
        message += f"Warm this key before freezing: {key}"
        if modes.freezes[-1:] != [True]:
            raise RecompileError(message)
        _warn_every_time(message)
        return None


def _warn_every_time(message: str) -> None:
    """Names the caller's line, and bypasses the registry that hides repeats."""
    frame, package = sys._getframe(), f"{Path(__file__).parent}{os.sep}"
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
    warnings.warn_explicit(message, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)
