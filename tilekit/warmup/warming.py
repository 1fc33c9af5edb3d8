"""`warming`: a block whose launches are collected and not run, and compiled when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import backends, symbolic
from ..arrays.torch_state import autograd_in_this_thread
from ..core import modes
from ..core.backend import Need
from ..errors import TilekitError
from .demand import Demand
from .report import WarmupReport, check_workers


@contextmanager
def warming(*, workers: int | None = None) -> Iterator[WarmupReport]:
    """This thread's launches run nothing. When the block ends, what they need is compiled on all
    cores, the report is filled in, and any failure is raised.

    Arrays may be real, or ArraySpecs, or torch's meta or fake tensors.
    """
    check_workers(workers)
    demand, report = Demand(), WarmupReport([])
    with collecting(demand), autograd_in_this_thread():
        yield report
    with modes.dry_run(None):
        report.results.extend(demand.compile(workers).results)
    report.check()


@contextmanager
def collecting(demand: Demand) -> Iterator[None]:
    collector = Collector(demand, demand.needs)
    try:
        with modes.dry_run(collector):
            yield
    finally:
        collector.close()


@dataclass(frozen=True)
class Collector(modes.DryRun):
    demand: Demand
    needs: dict[Need, None]
    """Where the plain launches go: to the demand, or to one configuration of a function."""
    _paths: dict[Any, symbolic.WarmPath] = field(default_factory=dict)
    """A sweep of sizes repeats a few keys, which a trace recognises far sooner."""
    _is_closed: list[bool] = field(default_factory=list)

    def apart(self) -> "Collector":
        return replace(self, needs={})

    def close(self) -> None:
        self._is_closed.append(True)
        while self._paths:
            self._paths.popitem()[1].close()

    def launch(self, launchable: Any, grid: Any, stream: Any, passed: tuple[Any, ...]) -> None:
        self._require_open()
        place = launchable, modes.forced_backend(), modes.current.get().target
        if (path := self._paths.get(place)) is None:
            find = partial(launchable.needs, self.demand)
            path = self._paths[place] = symbolic.WarmPath(lambda *call: (find(*call), True), find)
        for need in path.call(grid, stream, passed):
            self.needs[need] = None

    def operation(self, request: Any, plan: Any, device: int, stream: Any) -> None:
        self._require_open()
        tokens = range(request.tokens, request.tokens + 1)
        chosen = backends.resolve_for_warmup(device, stream)
        self.demand.add_operation(request.operation, tokens, chosen)

    def function(self, tuner: Any, passed: tuple[Any, ...]) -> Any:
        return tuner.collect(self, passed)

    def _require_open(self) -> None:
        if self._is_closed:
            raise TilekitError(
                "This task or thread was started inside tilekit.warming(), which has ended, so its"
                " launches would run nothing. Start it outside the block."
            )
