"""Compiles configurations aside, and drops those that can be seen to be slow with no GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from ..backends.cuda.cubins import analyse
from ..compiler import resources, tileiras
from ..compiler.remarks import Remark
from ..core.backend import Backend
from ..core.specialization import Specialization
from ..errors import ArgumentError, TilekitError
from ..inspection.advice import faults, overflows_registers
from ..inspection.report import compile_aside
from ..support import parallel

_COMPILE_SECONDS = 60.0
_USUAL_ARCHITECTURE = "sm_90"


@contextmanager
def impatient() -> Iterator[None]:
    """A configuration that is very slow to compile is not worth waiting for."""
    token = tileiras.default_timeout.set(_COMPILE_SECONDS)
    try:
        yield
    finally:
        tileiras.default_timeout.reset(token)


@dataclass(eq=False)
class Build:
    """One specialization's code. It does not count as warm, so no manifest names it."""

    specialization: Specialization
    backend: Backend
    code: Any = None
    faults: frozenset[str] = frozenset()
    is_oversized: bool = False
    """A tile is larger than the registers. Such code spills, and is very slow to compile."""
    error: Exception | None = None
    seconds: float = 0.0

    @cached_property
    def effects(self) -> Any:
        own, architecture = self.specialization, self.backend.target.architecture
        export = self.code.bytecode or partial(own.export, architecture=architecture)
        return analyse(export())[1]

    def attempt(self, is_last_resort: bool = True) -> None:
        if self.code is None and self.error is None:
            started = time.perf_counter()
            try:
                with impatient():
                    self._compile(is_last_resort)
            except Exception as error:
                self.error = error
            self.seconds += time.perf_counter() - started

    def _compile(self, is_last_resort: bool) -> None:
        own, target = self.specialization, self.backend.target
        family, key, architecture = own.family, own.key, target.architecture or _USUAL_ARCHITECTURE
        code: Any = own.built.get(target) if target.can_compile else family.loaded(key, target)
        if code is None:
            if not target.can_compile:
                tileiras.find()  # which says what is missing
            bytecode = own.export(architecture=target.architecture)
            self.is_oversized = overflows_registers(analyse(bytecode)[0], key, architecture)
            if target.backend != "cuda":
                code = own.compiled(self.backend.compile)
            elif is_last_resort or not self.is_oversized:
                code = compile_aside(family, key, architecture, bytecode)
        if code and target.backend == "cuda":
            remarks = [Remark(*fields) for fields in code.remarks or ()]
            self.faults = faults(resources.read(code.image), remarks)
        self.code = code


@dataclass(eq=False, kw_only=True)
class Entrant:
    """One configuration, with the code of each of its launches."""

    builds: dict[Specialization, Build] = field(default_factory=dict)
    refusal: Exception | None = None
    """What went wrong other than in a compile."""

    @property
    def error(self) -> Exception | None:
        return self.refusal or next((own.error for own in self.builds.values() if own.error), None)

    @property
    def is_compiled(self) -> bool:
        return not self.refusal and all(own.code for own in self.builds.values())

    @property
    def is_oversized(self) -> bool:
        return any(own.is_oversized for own in self.builds.values())

    @property
    def faults(self) -> frozenset[str]:
        return frozenset(fault for own in self.builds.values() for fault in own.faults)

    def is_worse_than_any(self, others: Sequence["Entrant"]) -> bool:
        return any(other.faults < self.faults for other in others)


def screen(
    contests: Sequence[Sequence[Entrant]],
    title: str,
    workers: int | None = None,
    beside: Sequence[Callable[[], Any]] = (),
) -> None:
    """Compiles on all cores. Oversized tiles are compiled only in a contest with nothing sound."""
    for is_last_resort in (False, True):
        builds: dict[Build, Callable[[], Any]] = {
            build: partial(build.attempt, is_last_resort)
            for contest in contests
            if not (is_last_resort and any(own.is_compiled and not own.faults for own in contest))
            for entrant in contest
            if not entrant.error
            for build in entrant.builds.values()
        }
        parallel.run([*builds.values(), *beside], title, "specializations", workers)
        beside = ()


def no_configuration_works(name: str, first: Any, error: Exception | None) -> Exception:
    """`first` is the first configuration, and `error` what it gave."""
    if isinstance(error, ArgumentError):
        return error
    failure = TilekitError(f"No configuration of {name} works. {first} gave: {error}")
    failure.__cause__ = error
    return failure
