"""Runs warm-ups in parallel, and says what became of each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from .. import driver
from ..core.keys import CacheKey
from ..errors import ArgumentError, TilekitError
from ..support import parallel

Job = tuple[str, Callable[[], CacheKey | None]]
"""A name, and what gives the key that it made warm, if it made any."""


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
            + (f"{result.kernel} FAILED: {result.error}" if result.error else "")
            + ("" if result.error else str(result.key or f"{result.kernel} was passed over"))
            for result in self.results
        ]
        failed = len(self.failures)
        return "\n".join([*lines, f"{len(self.results) - failed} warm, {failed} failed"])


def failing(name: str, error: Exception) -> Job:
    def fail() -> NoReturn:
        raise error

    return name, fail


def check_workers(workers: int | None) -> None:
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ArgumentError(f"`workers` is {workers!r}. Pass a positive int, or None.")


def run(jobs: Sequence[Job], workers: int | None = None) -> WarmupReport:
    check_workers(workers)
    # A new thread has no CUDA context, and would warm device 0.
    context = driver.current_context()

    def attempt(name: str, job: Callable[[], CacheKey | None]) -> WarmupResult:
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
