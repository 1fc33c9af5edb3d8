"""Finds the fastest configuration on a GPU: compile, drop, compare, time."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from .. import driver
from ..arrays import ArraySpec, View, require
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin, analyse
from ..compiler import resources, tileiras
from ..compiler.remarks import Remark
from ..core import convention
from ..core.keys import CacheKey
from ..core.specialization import Specialization
from ..errors import ArgumentError, GpuError
from ..inspection.advice import faults, overflows_registers
from ..inspection.report import compile_aside
from ..kernel import kernel_of
from ..support import caller, parallel
from ..support.progress import Progress
from . import comparison
from .bench import Bench
from .calls import TunedCall
from .consensus import Consensus
from .space import TuningKey, Variant
from .tolerance import Tolerance
from .trials import Candidate, Trial, TuningReport, no_configuration_works

_COMPILE_SECONDS = 60.0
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
        compiled: dict[tuple[CacheKey, str], Cubin],
    ) -> None:
        """`compiled` holds unloaded code from earlier searches, and receives this one's."""
        self.call, self.family, self.backend = call, call.space.family, backend
        self.tolerance, self.compiled = tolerance, compiled

    def run(
        self, tuning_key: TuningKey, variants: Sequence[Variant]
    ) -> tuple[Variant, TuningReport]:
        started, name = time.perf_counter(), self.family.parameters.kernel
        everyone = [Candidate(variant, Trial(variant.config)) for variant in variants]
        self._compile(everyone)
        compiled = [candidate for candidate in everyone if candidate.trial.outcome == "timed"]
        try:
            winner = self._choose(compiled) if compiled else None
        finally:
            for candidate in compiled:
                candidate.cubin.unload()
        if winner is None:
            raise no_configuration_works(name, everyone[0].variant, everyone[0].error)
        winner.launch.specialization.install(self.backend.target, _fresh(winner.cubin))
        if wrong := [c.trial for c in everyone if c.trial.outcome == "disagrees"]:
            caller.warn(
                f"{len(wrong)} configuration(s) of {name} give other results than the rest, and"
                f" were not chosen. {wrong[0].config} {wrong[0].reason}. Check the kernel with"
                " tilekit.testing.assert_configs_agree, or pass autotune `ignore` or `rtol`."
            )
        trials = sorted(
            (c.trial for c in everyone), key=lambda t: (t is not winner.trial, t.seconds or 1e9)
        )
        gpu, seconds = driver.device(self.backend.device).name, time.perf_counter() - started
        return winner.variant, TuningReport(
            name, tuning_key.key, gpu, winner.variant.config, trials, seconds
        )

    def _compile(self, candidates: list[Candidate]) -> None:
        architecture = self.backend.architecture

        def prepare(candidate: Candidate, is_last_resort: bool) -> None:
            tileiras.default_timeout.set(_COMPILE_SECONDS)
            arguments, key = candidate.launch.arguments, candidate.launch.arguments.key
            if (cubin := self.compiled.get((key, architecture))) is None:
                bytecode = Specialization(self.family, key).export(architecture=architecture)
                # Such code spills, and takes many times as long to compile as the rest.
                if not is_last_resort and overflows_registers(
                    analyse(bytecode)[0], key, architecture
                ):
                    candidate.reject("dropped", "a tile is larger than the registers")
                    return
                cubin = compile_aside(self.family, key, architecture, bytecode)
            assert cubin.bytecode and cubin.remarks is not None
            self.compiled[key, architecture], candidate.cubin = cubin, _fresh(cubin)
            remarks = [Remark(*fields) for fields in cubin.remarks]
            candidate.faults = faults(resources.read(cubin.image), remarks)
            read = convention.arrays_at(arguments, analyse(cubin.bytecode())[1].read)
            candidate.read, candidate.trial.outcome, candidate.trial.reason = (
                {v.name for v in read},
                "timed",
                "",
            )
            for view in convention.arrays_at(arguments, cubin.written):
                if view.span and view.dtype not in compared:  # ready by the time it is needed
                    compared.add(view.dtype)
                    _compile_comparison(view, self.tolerance, self.backend)

        def attempt_all(outcome: str) -> None:
            step = partial(prepare, is_last_resort=outcome == "dropped")
            jobs = [
                partial(_attempt, step, c, Exception)
                for c in candidates
                if c.trial.outcome == outcome
            ]
            parallel.run(jobs, f"compiling {self.family.parameters.kernel}", "configurations")

        def describe(candidate: Candidate) -> None:
            candidate.launch = self.call.launch_with(candidate.variant)
            self.backend.check_grid(candidate.launch.grid)

        # Arrays are described in the caller's thread, which has their context and current stream.
        for candidate in candidates:
            _attempt(describe, candidate, ArgumentError)
        compared: set[str] = set()
        attempt_all("timed")
        if not any(c.trial.outcome == "timed" and not c.faults for c in candidates):
            attempt_all("dropped")

    def _choose(self, candidates: list[Candidate]) -> Candidate | None:
        written = {
            v.name
            for c in candidates
            for v in convention.outputs(c.launch.arguments, c.cubin.written)
        }
        with Bench(
            candidates[0].launch.arguments.views, self.backend.device, self.call.stream
        ) as bench:
            outputs = bench.protect(written, {name for c in candidates for name in c.read})
            consensus = Consensus(
                bench, [v for v in outputs if self.tolerance.covers(v)], self.tolerance
            )
            launches = {}

            def run_once(candidate: Candidate) -> None:
                launches[candidate] = bench.pack(candidate.cubin, candidate.launch)
                bench.run(launches[candidate])

            # One that spills runs only if there are too few others to check each other.
            for candidate in sorted(candidates, key=lambda candidate: len(candidate.faults)):
                compared = sum(map(len, consensus.groups))
                if compared >= _FEWEST_COMPARED and _is_worse(candidate, consensus.majority()):
                    candidate.reject("dropped", ", ".join(sorted(candidate.faults)))
                elif _attempt(run_once, candidate, GpuError):
                    consensus.add(candidate)
            if not consensus.groups:
                return None
            agreed = consensus.reject_minority()
            for candidate in agreed:
                if _is_worse(candidate, agreed):
                    candidate.reject("dropped", ", ".join(sorted(candidate.faults)))
            return _find_fastest(
                bench, {c: launches[c] for c in agreed if c.trial.outcome == "timed"}
            )


def _compile_comparison(view: View, tolerance: Tolerance, backend: CudaBackend) -> None:
    spec = require("ours", ArraySpec(view.shape, view.dtype, strides=view.strides))
    _, args = comparison.call(spec, spec, ArraySpec((1,), "int32"), tolerance)
    launch = kernel_of(comparison.count_differences).describe((1, 1, 1), None, args)
    launch.specialization.build(backend.target, backend.compile)


def _fresh(cubin: Cubin) -> Cubin:
    """The same code with handles of its own, so that unloading it touches no other user."""
    return Cubin(cubin.key, cubin.image, cubin.written, cubin.bytecode_version)


def _is_worse(candidate: Candidate, others: list[Candidate]) -> bool:
    return any(other.faults < candidate.faults for other in others)


def _attempt(
    step: Callable[[Candidate], None], candidate: Candidate, errors: type[Exception]
) -> bool:
    try:
        step(candidate)
    except errors as error:
        candidate.error = error
        candidate.reject("failed", str(error))
    return candidate.error is None


def _find_fastest(bench: Bench, launches: dict[Candidate, Callable[[], None]]) -> Candidate:
    def median(candidate: Candidate) -> float:
        return candidate.trial.seconds or 0.0

    with ExitStack() as graphs, Progress("timing", len(_ROUNDS), "rounds") as progress:
        timers = {candidate: bench.timer(launch, graphs) for candidate, launch in launches.items()}
        field = list(timers)
        bench.sample(list(timers.values()))  # a graph's first launch uploads it
        for samples, margin in _ROUNDS:
            deadline = time.perf_counter() + _ROUND_SECONDS
            for _ in range(samples):
                for candidate, seconds in zip(
                    field, bench.sample([timers[c] for c in field]), strict=True
                ):
                    candidate.trial.samples.append(seconds)
                if time.perf_counter() > deadline:
                    break
            field.sort(key=median)
            # The runner-up always stays, in case its samples so far were unlucky.
            field = field[:2] + [c for c in field[2:] if median(c) <= margin * median(field[0])]
            progress.advance(1)
        return field[0]
