"""Demand: all that some calls need compiled. Every kind of warm-up fills one."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..core.backend import Backend, Backends, Need
from ..core.keys import CacheKey
from ..core.specialization import Specialization
from . import report
from .report import Job, WarmupReport
from .screening import Build, Entrant, no_configuration_works, screen


@dataclass
class Contest:
    """The configurations of the calls that will share a choice, which is not made yet."""

    name: str
    backends: Backends
    """The last is the one that will choose."""
    entrants: dict[Any, Entrant] = field(default_factory=dict)
    """By their variants, each of which has a `config`."""

    def survivors(self) -> list[Entrant]:
        """The first is the one that runs where nothing can be tuned."""
        compiled = [own for own in self.entrants.values() if own.is_compiled]
        sound = [own for own in compiled if not own.is_worse_than_any(compiled)]
        if self.backends[-1].target.backend == "cuda":
            return sound
        return sound[:1] + [own for own in sound[1:] if not own.is_oversized]

    def failure(self) -> Exception:
        variant, entrant = next(iter(self.entrants.items()))
        return no_configuration_works(self.name, variant.config, entrant.error)


class Demand:
    def __init__(self) -> None:
        self.needs: dict[Need, None] = {}
        self._contests: dict[Hashable, Contest] = {}
        self._builds: dict[tuple[Specialization, Backend], Build] = {}
        self._tokens: dict[tuple[Any, Backends], set[range]] = {}

    def add_operation(self, operation: Any, tokens: range, backends: Iterable[Backend]) -> None:
        self._tokens.setdefault((operation, tuple(backends)), set()).add(tokens)
        operation.note_use(tokens)

    def enter(
        self,
        key: Hashable,
        name: str,
        backends: Backends,
        variant: Any,
        needs: Iterable[Specialization] | Exception,
    ) -> None:
        """Adds what one configuration needs for one call, or why it cannot serve that call."""
        if (contest := self._contests.get((key, backends))) is None:
            contest = self._contests.setdefault((key, backends), Contest(name, backends))
        entrant = contest.entrants.get(variant) or contest.entrants.setdefault(variant, Entrant())
        if isinstance(needs, Exception):
            entrant.refusal = needs
            return
        for own in needs:
            if own not in entrant.builds:
                place = own, backends[-1]
                entrant.builds[own] = self._builds.setdefault(place, Build(*place))

    def jobs(self) -> list[Job]:
        """One for each specialization that is certain to be needed."""
        wanted: dict[Specialization, dict[Backend, None]] = {}
        for specialization, backends in (*self.needs, *self._planned()):
            wanted.setdefault(specialization, {}).update(dict.fromkeys(backends))
        return [(own.key.kernel, partial(_warm, own, on)) for own, on in wanted.items()]

    def compile(self, workers: int | None = None) -> WarmupReport:
        contests = list(self._contests.values())
        screen([list(own.entrants.values()) for own in contests], "compiling", workers)
        survivors = [contest.survivors() for contest in contests]
        builds = {own: None for found in survivors for one in found for own in one.builds.values()}
        for build in builds:
            family, key = build.specialization.family, build.specialization.key
            if key not in family.ready:
                family.optional.add(key)
            build.specialization.install(build.backend.target, build.code)
        failures = []
        for contest, found in zip(contests, survivors, strict=True):
            if found:
                self.needs |= {Need(own, contest.backends): None for own in found[0].builds}
            else:
                failures.append(report.failing(contest.name, contest.failure()))
        certain = {need.specialization for need in self.needs}
        others = (build for build in builds if build.specialization not in certain)
        loads = [(build.specialization.key.kernel, partial(_load, build)) for build in others]
        seconds: dict[Any, float] = {build.specialization.key: build.seconds for build in builds}
        results = report.run([*self.jobs(), *loads, *failures], workers).results
        return WarmupReport(
            [replace(r, seconds=r.seconds + seconds.get(r.key, 0)) for r in results]
        )

    def _planned(self) -> Iterator[Need]:
        for (operation, backends), spans in self._tokens.items():
            for tokens in joined(spans):
                for backend in backends:
                    for own in operation.specializations(backend.target.architecture, tokens):
                        yield Need(own, (backend,))


def joined(spans: Iterable[range]) -> list[range]:
    """The same numbers in the fewest ranges."""
    found: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if found and span.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


def _warm(specialization: Specialization, backends: Iterable[Backend]) -> CacheKey:
    for backend in backends:
        backend.warm(specialization)
    specialization.family.optional.discard(specialization.key)
    return specialization.key


def _load(build: Build) -> CacheKey:
    build.backend.warm(build.specialization)
    return build.specialization.key
