"""Warms many specializations at once, from calls or from a manifest."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from .. import backends, driver
from ..arrays import NOWHERE
from ..core.backend import Backend
from ..core.keys import CacheKey
from ..core.specialization import Specialization
from ..errors import ArgumentError, TilekitError
from ..launcher import Launcher, kernel_name
from ..ops import usage
from ..ops.operation import Operation
from ..support import parallel
from ..tuning import choices
from . import manifest

T = TypeVar("T")
Job = tuple[str, Callable[[], CacheKey]]


@dataclass(frozen=True)
class WarmupResult:
    kernel: str
    key: CacheKey | None
    seconds: float
    error: Exception | None


@dataclass(frozen=True)
class WarmupReport:
    results: list[WarmupResult]
    """One for each request, in order."""

    @property
    def failures(self) -> list[WarmupResult]:
        return [result for result in self.results if result.error]

    def check(self) -> "WarmupReport":
        """Raises if any warm-up failed."""
        if failures := self.failures:
            raise TilekitError(str(WarmupReport(failures))) from failures[0].error
        return self

    def __str__(self) -> str:
        lines = [
            f"{result.seconds:7.2f} s  "
            + (f"{result.kernel} FAILED: {result.error}" if result.error else str(result.key))
            for result in self.results
        ]
        failed = len(self.failures)
        return "\n".join([*lines, f"{len(self.results) - failed} warm, {failed} failed"])


def warmup_many(calls: Iterable[Sequence[Any]], *, workers: int | None = None) -> WarmupReport:
    """Warms each `(kernel[grid], args)` or `(kernel[grid], args, kwargs)`, in parallel."""
    jobs: list[Job] = []
    for position, call in enumerate(calls):
        if not (
            isinstance(call, Sequence) and len(call) in (2, 3) and isinstance(call[0], Launcher)
        ):
            raise ArgumentError(f"`calls[{position}]` is {call!r}. Pass (kernel[grid], args).")
        launcher, args, kwargs = call[0], call[1], call[2] if len(call) == 3 else {}
        jobs.append((kernel_name(launcher), partial(launcher.warmup, *args, **kwargs)))
    return run(jobs, workers)


def warmup_manifest(path: str | os.PathLike[str], *, workers: int | None = None) -> WarmupReport:
    """Warms every entry of a manifest. It imports the modules that the manifest names."""
    entries, chosen = manifest.read(path), backends.resolve_for_warmup(NOWHERE)
    jobs: list[Job] = []
    calls: list[tuple[Operation, range]] = []
    # Names are resolved in this thread: it may hold the import lock of a kernel's module.
    for entry in entries:
        try:
            if "operation" in entry:
                calls += manifest.calls(entry)
            elif "choice" in entry:
                choices.remember(*manifest.chosen([entry])[0])
            else:
                job = partial(_warm_any, manifest.candidates(entry), chosen)
                jobs.append((manifest.title(entry), job))
        except TilekitError as error:
            jobs.append((manifest.title(entry), partial(_raise, error)))
    return run(jobs + operation_jobs(calls, chosen), workers)


def operation_jobs(
    calls: Iterable[tuple[Operation, range]], chosen: Sequence[Backend]
) -> list[Job]:
    """One job for each specialization that the calls need on any of the backends."""
    needed: dict[Specialization, set[Backend]] = {}
    for operation, tokens in calls:
        for backend in chosen:
            for specialization in operation.specializations(backend.target.architecture, tokens):
                needed.setdefault(specialization, set()).add(backend)
        usage.record(operation, tokens)
    return [(s.key.kernel, partial(_warm_any, [s], wanting)) for s, wanting in needed.items()]


def _warm_any(candidates: Sequence[Specialization], chosen: Iterable[Backend]) -> CacheKey:
    def warm(specialization: Specialization) -> CacheKey:
        for backend in chosen:
            backend.warm(specialization)
        return specialization.key

    return those_that_compile(warm, candidates)[0]


def those_that_compile(
    build: Callable[[Specialization], T], candidates: Sequence[Specialization]
) -> list[T]:
    """A key was saved for one of a factory's kernels, and need not suit the others."""
    built, errors = [], []
    for specialization in candidates:
        try:
            built.append(build(specialization))
        except Exception as error:
            errors.append(error)
    if not built:
        raise errors[0]
    return built


def _raise(error: Exception) -> NoReturn:
    raise error


def run(jobs: Sequence[Job], workers: int | None = None) -> WarmupReport:
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ArgumentError(f"`workers` is {workers!r}. Pass a positive int, or None.")
    # A new thread has no CUDA context, and would warm device 0.
    context = driver.current_context()

    def attempt(name: str, job: Callable[[], CacheKey]) -> WarmupResult:
        started, key, error = time.perf_counter(), None, None
        try:
            if context:
                driver.call("cuCtxSetCurrent", context)
            key = job()
        except Exception as failure:
            error = failure
        return WarmupResult(name, key, time.perf_counter() - started, error)

    attempts = [partial(attempt, *job) for job in jobs]
    return WarmupReport(parallel.run(attempts, "warming", "specializations", workers))
