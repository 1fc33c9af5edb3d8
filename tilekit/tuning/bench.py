"""Runs and times launches on the GPU, on copies of whatever they write."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from ctypes import c_float
from typing import Any, NamedTuple, Self

from .. import driver
from ..arrays import HOST, Stream, View, overlapping
from ..backends.cuda import staging, streams, tables
from ..backends.cuda.cubins import Cubin
from ..backends.cuda.packing import packed
from ..core import convention
from ..core.backend import Launch
from . import choices

_NON_BLOCKING, _RELAXED, _AS_A_NODE = 1, 2, 1
_LEAD_MARGIN, _LONGEST_LEAD = 2, 0.01
POISON = 0xFF
"""NaN in every float type that has one."""


class Timer(NamedTuple):
    """A graph that restores the outputs, flushes L2, and launches between two events."""

    graph: int
    start: int
    end: int


class Bench(ExitStack):
    """The caller's arrays are never written. One bench runs at a time."""

    def __init__(self, views: list[View], device: int, stream: Stream | None) -> None:
        super().__init__()
        self._given, self.device, self._callers_stream = views, device, stream

    def __enter__(self) -> Self:
        with ExitStack() as opening:
            opening.callback(ExitStack.__exit__, self, None, None, None)
            self.enter_context(choices.tuning)
            self.enter_context(driver.on_device(self.device))
            self.enter_context(driver.outside_capture())
            self.stream = driver.get("cuStreamCreate", _NON_BLOCKING)
            self.callback(driver.call, "cuStreamDestroy_v2", self.stream)
            views, named = self._given, self._callers_stream
            if views and views[0].device == HOST:
                views = list(self.copies(views).values())
            else:
                own = streams.choose(named, views, self.device)
                earlier = [own, *streams.pending(views, named, own)]
                streams.acquire(views, self.stream, earlier)
            self._originals = {view.name: view for view in views}
            self._placed = dict(self._originals)
            self._flushed_bytes = 2 * driver.rates(self.device)[2]
            self._flushed = self.allocate(self._flushed_bytes)[0]
            self._upload = self.enter_context(tables.uploader(self.device, self.stream))
            opening.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        driver.library().cuStreamSynchronize(self.stream)  # nothing may be in use when it is freed
        super().__exit__(*error)

    def allocate(self, size: int) -> tuple[int, None]:
        address = driver.get("cuMemAlloc_v2", size)
        self.callback(driver.call, "cuMemFree_v2", address)
        return address, None

    def copies(self, views: list[View]) -> dict[View, View]:
        return staging.mirror(views, self.device, self.allocate, staging.copier(self.stream))

    def protect(self, written: Collection[str], read: Collection[str]) -> list[View]:
        """Gives the written arrays, and any that overlap them, copies. Returns the written ones."""
        self._restored: list[tuple[int, int, int]] = []
        self._poisoned: list[View] = []
        for group in overlapping(list(self._originals.values())):
            if any(view.name in written for view in group):
                copies = self.copies(group)
                self._placed |= {view.name: copies[view] for view in group}
                if any(view.name in read for view in group):
                    self._restored += [(copies[v].address, v.address, v.span) for v in group]
                else:
                    self._poisoned += copies.values()
        return [view for name, view in self._placed.items() if name in written and view.span]

    def pack(self, cubin: Cubin, launch: Launch) -> Callable[[], None]:
        copies = {view: self._placed[view.name] for view in launch.arguments.views}
        placed = launch.moved(copies, self.device)._replace(starts_early=False)
        submit = packed(cubin, self.device, placed, self.stream, self._upload)
        return (lambda: None) if 0 in launch.grid else submit

    def run(self, launch: Callable[[], None]) -> None:
        """What a launch leaves out of an array that it only writes then shows."""
        for view in self._poisoned:
            driver.call("cuMemsetD8Async", view.address, POISON, view.span, self.stream)
        self._restore()
        launch()

    def timer(self, launch: Callable[[], None], owner: ExitStack) -> Timer:
        start, end = _events(owner)
        driver.call("cuStreamBeginCapture_v2", self.stream, _RELAXED)
        try:
            self._restore()
            driver.call("cuMemsetD8Async", self._flushed, 0, self._flushed_bytes, self.stream)
            driver.call("cuEventRecordWithFlags", start, self.stream, _AS_A_NODE)
            launch()
            driver.call("cuEventRecordWithFlags", end, self.stream, _AS_A_NODE)
        finally:
            graph = driver.end_capture(self.stream)
            owner.callback(driver.call, "cuGraphDestroy", graph)
        runnable = driver.get("cuGraphInstantiateWithFlags", graph, 0)
        owner.callback(driver.call, "cuGraphExecDestroy", runnable)
        return Timer(runnable, start, end)

    def timer_of(self, cubin: Cubin, launch: Launch, effects: Any) -> Timer:
        """For the one launch that the bench was made for."""
        written = convention.outputs(launch.arguments, effects.written)
        read = convention.arrays_at(launch.arguments, effects.read)
        self.protect([view.name for view in written], [view.name for view in read])
        return self.timer(self.pack(cubin, launch), self)

    def time_eagerly(
        self, run: Callable[[], Any], streams: Sequence[int], lead: float
    ) -> tuple[float, float]:
        """The seconds of any Python's work on these streams, and those that the host took.

        It may allocate or wait, so it is in no graph. The GPU flushes L2 for `lead` seconds, in
        which the host gets ahead of it.
        """
        (first, *others), size = streams, self._flushed_bytes
        with ExitStack() as cleanup:
            start, end = _events(cleanup)
            flushes = _LEAD_MARGIN * min(lead, _LONGEST_LEAD) * driver.rates(self.device)[1] / size
            for _ in range(2 + int(flushes)):
                driver.call("cuMemsetD8Async", self._flushed, 0, size, first)
            started = time.perf_counter()
            driver.call("cuEventRecord", start, first)
            for stream in others:
                driver.order(first, stream)
            result = run()  # its memory is in use until the end
            for stream in others:
                driver.order(stream, first)
            driver.call("cuEventRecord", end, first)
            host_seconds = time.perf_counter() - started
            driver.call("cuStreamSynchronize", first)
            del result
            return _seconds(start, end), host_seconds

    def sample(self, timers: Sequence[Timer]) -> list[float]:
        """Seconds for each. Taking turns makes a drifting clock hit them all alike."""
        for timer in timers:
            driver.call("cuGraphLaunch", timer.graph, self.stream)
        driver.call("cuStreamSynchronize", self.stream)
        return [_seconds(timer.start, timer.end) for timer in timers]

    def _restore(self) -> None:
        for copy in self._restored:
            driver.call("cuMemcpyAsync", *copy, self.stream)


def _events(owner: ExitStack) -> list[int]:
    events = [driver.get("cuEventCreate", 0) for _ in range(2)]
    for event in events:
        owner.callback(driver.call, "cuEventDestroy_v2", event)
    return events


def _seconds(start: int, end: int) -> float:
    driver.call("cuEventElapsedTime_v2", milliseconds := c_float(), start, end)
    return milliseconds.value / 1e3
