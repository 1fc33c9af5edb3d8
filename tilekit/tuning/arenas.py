"""Where a search runs its candidates: on copies for a kernel, and undone for a function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from .. import launching
from ..arrays import View
from ..backends.cuda import memory
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin
from ..core import convention
from ..core.backend import Launch
from ..core.specialization import Specialization
from ..errors import GpuError
from ..warmup.screening import Build
from .bench import Bench, Timer
from .function_calls import FunctionCall, arrays_in
from .repeater import Repeater
from .tolerance import Tolerance
from .trials import Candidate


class Arena(ABC):
    failures: type[Exception]
    """What a candidate may raise and only be passed over."""

    def __init__(self, bench: Bench, backend: CudaBackend, tolerance: Tolerance) -> None:
        self.bench, self.backend, self.tolerance = bench, backend, tolerance
        self._loaded: dict[Cubin, Cubin] = {}

    def loaded(self, cubin: Cubin) -> Cubin:
        """The same code with handles of its own, which end with the bench."""
        if cubin not in self._loaded:
            self._loaded[cubin] = cubin.unloaded()
            self.bench.callback(self._loaded[cubin].unload)
        return self._loaded[cubin]

    @abstractmethod
    def admit(self, candidate: Candidate) -> None:
        """Learns what it reads and writes. Every candidate is admitted before any is compared."""

    @abstractmethod
    def results(self, candidate: Candidate) -> list[View]:
        """Runs it once, to its end."""

    @abstractmethod
    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        """The seconds of one run of each."""


class KernelArena(Arena):
    failures = GpuError

    def __init__(self, bench: Bench, backend: CudaBackend, tolerance: Tolerance) -> None:
        super().__init__(bench, backend, tolerance)
        self._written, self._read = set[str](), set[str]()
        self._outputs: list[View] | None = None
        self._launches: dict[Candidate, Callable[[], None]] = {}
        self._timers: dict[Candidate, Timer] = {}

    def admit(self, candidate: Candidate) -> None:
        (launch,), (build,) = candidate.launches, candidate.builds.values()
        arguments = launch.arguments
        self._written |= {view.name for view in convention.outputs(arguments, build.code.written)}
        self._read |= {view.name for view in convention.arrays_at(arguments, build.effects.read)}

    def results(self, candidate: Candidate) -> list[View]:
        if self._outputs is None:
            self._outputs = self.bench.protect(self._written, self._read)
        (launch,), (build,) = candidate.launches, candidate.builds.values()
        self._launches[candidate] = self.bench.pack(self.loaded(build.code), launch)
        self.bench.run(self._launches[candidate])
        memory.wait(self.bench.device, self.bench.stream)
        return list(filter(self.tolerance.covers, self._outputs))

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        for candidate in candidates:
            if candidate not in self._timers:
                self._timers[candidate] = self.bench.timer(self._launches[candidate], self.bench)
        return self.bench.sample([self._timers[candidate] for candidate in candidates])


class FunctionArena(Arena):
    failures = Exception

    def __init__(
        self,
        bench: Bench,
        backend: CudaBackend,
        tolerance: Tolerance,
        call: FunctionCall,
        build_of: Callable[[Specialization], Build],
    ) -> None:
        super().__init__(bench, backend, tolerance)
        self._call, self._build_of = call, build_of
        self._repeater = Repeater(arrays_in(call.values), self._prepare)

    def _prepare(self, launch: Launch) -> Launch:
        """A launch that depends on another's results is first seen, and compiled, here."""
        if launching.backend_of(launch).target != self.backend.target:
            return launch
        build = self._running.builds[launch.specialization] = self._build_of(launch.specialization)
        build.attempt()
        if build.error:
            raise build.error
        if self.backend.target not in (aside := self._repeater.aside(launch)).specialization.built:
            aside.specialization.install(self.backend.target, self.loaded(build.code))
        return aside

    def _run_of(self, candidate: Candidate) -> Callable[[], None]:
        self._running = candidate
        return partial(self._call.run, candidate.variant)

    def admit(self, candidate: Candidate) -> None:
        self._repeater.learn(self._run_of(candidate))

    def results(self, candidate: Candidate) -> list[View]:
        return self._repeater.results(self._run_of(candidate), self.tolerance)

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        return [self._repeater.seconds(self._run_of(own), self.bench) for own in candidates]
