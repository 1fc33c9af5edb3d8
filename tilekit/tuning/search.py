"""Finds the fastest configuration on a GPU: compile, drop, compare, time."""

import contextlib
import time
from collections.abc import Callable, Sequence

from .. import driver
from ..arrays import ArraySpec, Stream, View, require
from ..backends.cuda import cubins
from ..backends.cuda.backend import CudaBackend
from ..core import convention, modes
from ..core.specialization import Specialization
from ..errors import ArgumentError
from ..kernel import kernel_of
from ..support import caller
from ..support.progress import Progress
from ..warmup.screening import Build, no_configuration_works, screen
from . import comparison
from .arenas import Arena, FunctionArena, KernelArena
from .bench import Bench
from .calls import TunedCall
from .consensus import Consensus
from .function_calls import FunctionCall
from .space import TuningKey, Variant
from .tolerance import Tolerance
from .trials import Candidate, Trial, TuningReport

_FEWEST_COMPARED = 3
_ROUNDS = ((1, 1.5), (2, 1.2), (5, 1.08), (10, 1.03), (20, 1.0))
"""Samples, and how far behind the leader a configuration may then be and still be timed."""
_ROUND_SECONDS = 0.25


class Search:
    def __init__(
        self,
        call: TunedCall,
        backend: CudaBackend,
        tolerance: Tolerance,
        builds: dict[tuple[Specialization, str], Build],
    ) -> None:
        """`builds` holds those of earlier searches, and receives this one's."""
        self.call, self.backend, self.tolerance, self._builds = call, backend, tolerance, builds
        self._name = call.space.binder.kernel

    def run(
        self, tuning_key: TuningKey, variants: Sequence[Variant]
    ) -> tuple[Variant, TuningReport]:
        started = time.perf_counter()
        everyone = [Candidate(variant, Trial(variant.config)) for variant in variants]
        with modes.dry_run(None):  # it may be a part of a function that is being tried out
            self._compile(everyone)
            winner = self._choose([own for own in everyone if own.trial.outcome == "timed"])
        if winner is None:
            raise no_configuration_works(self._name, variants[0].config, everyone[0].error)
        for specialization, build in winner.builds.items():
            if self.backend.target.can_compile:  # or else the code is loaded already
                specialization.install(self.backend.target, build.code.unloaded())
            specialization.family.optional.discard(specialization.key)
        if wrong := [c.trial for c in everyone if c.trial.outcome == "disagrees"]:
            caller.warn(
                f"{len(wrong)} configuration(s) of {self._name} give other results than the rest,"
                f" and were not chosen. {wrong[0].config} {wrong[0].reason}. Check it with"
                " tilekit.testing.assert_configs_agree, or pass autotune `ignore` or `rtol`."
            )
        trials = sorted(
            (c.trial for c in everyone), key=lambda t: (t is not winner.trial, t.seconds or 1e9)
        )
        gpu, seconds = driver.device(self.backend.device).name, time.perf_counter() - started
        return winner.variant, TuningReport(
            self._name, tuning_key.key, gpu, winner.variant.config, trials, seconds
        )

    def _build_of(self, specialization: Specialization) -> Build:
        place = specialization, self.backend.architecture
        return self._builds.setdefault(place, Build(specialization, self.backend))

    def _compile(self, candidates: list[Candidate]) -> None:
        def describe(candidate: Candidate) -> None:
            candidate.launches = self.call.launches(candidate.variant)
            for launch in candidate.launches:
                self.backend.check_grid(launch.grid)
                candidate.builds[launch.specialization] = self._build_of(launch.specialization)

        for place in [place for place, build in self._builds.items() if build.error]:
            del self._builds[place]  # its cause may have passed
        # Arrays are described in the caller's thread, which has their context and current stream.
        for candidate in candidates:
            _attempt(describe, candidate, ArgumentError)
        screen([candidates], f"compiling {self._name}", beside=self._comparisons(candidates))
        for candidate in candidates:
            if candidate.error:
                candidate.reject("failed", str(candidate.error))
            elif not candidate.is_compiled:
                candidate.reject("dropped", "a tile is larger than the registers")

    def _comparisons(self, candidates: list[Candidate]) -> list[Callable[[], None]]:
        """A job that has the comparison's kernel ready by the time that it is needed."""
        launches = next((own.launches for own in candidates if own.launches), [])

        def compile() -> None:
            with contextlib.suppress(Exception):  # the configuration's own compile reports it
                written = cubins.written_by(launches[-1].specialization.export())
                for view in convention.arrays_at(launches[-1].arguments, written):
                    _compile_comparison(view, self.tolerance, self.backend)

        return [compile] if launches and self.backend.target.can_compile else []

    def _choose(self, candidates: list[Candidate]) -> Candidate | None:
        if not candidates:
            return None
        call, backend = self.call, self.backend
        views = [] if isinstance(call, FunctionCall) else candidates[0].launches[0].arguments.views
        with Bench(views, backend.device, call.stream) as bench:
            arena: Arena = KernelArena(bench, backend, self.tolerance)
            if isinstance(call, FunctionCall):
                arena = FunctionArena(bench, backend, self.tolerance, call, self._build_of)
            consensus = Consensus(self.tolerance, Stream(bench.stream))

            def compare(candidate: Candidate) -> None:
                consensus.add(candidate, arena.results(candidate))

            admitted = [own for own in candidates if _attempt(arena.admit, own, arena.failures)]
            # One that spills is compared only if there are too few others to check each other.
            for candidate in sorted(admitted, key=lambda candidate: len(candidate.faults)):
                are_enough = sum(map(len, consensus.groups)) >= _FEWEST_COMPARED
                if are_enough and candidate.is_worse_than_any(consensus.majority()):
                    candidate.reject("dropped", ", ".join(sorted(candidate.faults)))
                else:
                    _attempt(compare, candidate, arena.failures)
            if not consensus.groups:
                return None
            agreed = consensus.reject_minority()
            for candidate in agreed:
                if candidate.is_worse_than_any(agreed):
                    candidate.reject("dropped", ", ".join(sorted(candidate.faults)))
            return _find_fastest(arena, [own for own in agreed if own.trial.outcome == "timed"])


def _compile_comparison(view: View, tolerance: Tolerance, backend: CudaBackend) -> None:
    spec = require("ours", ArraySpec(view.shape, view.dtype, strides=view.strides))
    _, args = comparison.call(spec, spec, ArraySpec((1,), "int32"), tolerance)
    launch = kernel_of(comparison.count_differences).describe((1, 1, 1), None, args)
    launch.specialization.build(backend.target, backend.compile)


def _attempt(
    step: Callable[[Candidate], None], candidate: Candidate, errors: type[Exception]
) -> bool:
    try:
        step(candidate)
    except errors as error:
        candidate.refusal = error
        candidate.reject("failed", str(error))
    return candidate.refusal is None


def _find_fastest(arena: Arena, field: list[Candidate]) -> Candidate:
    def median(candidate: Candidate) -> float:
        return candidate.trial.seconds or 0.0

    with Progress("timing", len(_ROUNDS), "rounds") as progress:
        arena.sample(field)  # a graph's first launch uploads it
        for samples, margin in _ROUNDS:
            deadline = time.perf_counter() + _ROUND_SECONDS
            for _ in range(samples):
                for candidate, seconds in zip(field, arena.sample(field), strict=True):
                    candidate.trial.samples.append(seconds)
                if time.perf_counter() > deadline:
                    break
            field.sort(key=median)
            # The runner-up always stays, in case its samples so far were unlucky.
            field = field[:2] + [c for c in field[2:] if median(c) <= margin * median(field[0])]
            progress.advance(1)
        return field[0]
