"""Repeater: runs one call of a function many times, each time from the same memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from .. import arrays, launching
from ..arrays import HOST, View
from ..arrays.torch_state import is_tensor
from ..backends.cuda import memory
from ..core import modes
from ..core.backend import Launch
from ..core.specialization import Family
from . import choices, comparison
from .bench import POISON, Bench
from .function_calls import leaves
from .journal import Journal, effects_of
from .rehearsal import without_autograd
from .tolerance import Tolerance

T = TypeVar("T")
Run = Callable[[], Any]


class Repeater:
    """`prepare` gives what is to be executed for each launch of a run."""

    def __init__(self, arguments: list[View], prepare: Callable[[Launch], Launch]) -> None:
        self._arguments, self._prepare = arguments, prepare
        self._journal = Journal(arguments)
        self._changed: set[View] = set()
        self._families: dict[Family, Family] = {}
        self._host_seconds = 0.0

    def aside(self, launch: Launch) -> Launch:
        """The same launch, in a family that no manifest names."""
        if (own := launch.family) not in self._families:
            self._families[own] = Family(own.function, own.parameters, listed=False)
        return launch._replace(family=self._families[own])

    @contextmanager
    def _submitting(self, submit: Callable[[Launch], None]) -> Iterator[None]:
        try:
            with modes.changed(submit=submit), without_autograd():
                yield
        finally:
            self._journal.wait()

    @contextmanager
    def _after(self, run: Run) -> Iterator[Any]:
        """Gives a run's result, and then undoes the run."""

        def submit(launch: Launch) -> None:
            if 0 not in launch.grid:
                launch.arguments.require_storage()
                prepared = self._prepare(launch)
                self._journal.note_launch(launch)
                launching.execute(prepared)

        try:
            with self._submitting(submit), self._journal.watching(POISON):
                result = run()
            yield result
        finally:
            self._journal.undo()

    def learn(self, run: Run) -> None:
        """Notes what a run reads and writes."""
        with self._after(run):
            for view in self._arguments:
                copy = None if is_tensor(view.array) else self._journal.copy_of(view)
                pair = [memory.as_bytes(own) for own in (view, copy) if own]
                if copy and comparison.differences(pair[0], pair[1], Tolerance()):
                    self._changed.add(view)

    def results(self, run: Run, tolerance: Tolerance) -> list[View]:
        """Copies of what it returns, and of each argument that any run has written."""
        journal = self._journal
        written = [
            view
            for view in filter(tolerance.covers, self._arguments)
            if view in self._changed or any(memory.overlap(view, own) for own in journal.written)
        ]
        with self._after(run) as result:
            returned = filter(tolerance.covers, _arrays_of(result))
            found = [memory.copy_of(view) for view in (*returned, *written)]
        # An element that it leaves out of an array that it only writes may have held the answer.
        if unread := [view for view in written if self._is_unread(view)]:
            for view in unread:
                journal.keep(view)
            for view in unread:
                memory.fill(view, POISON)
            with self._after(run):
                found += map(memory.copy_of, unread)
        return found

    def _is_unread(self, view: View) -> bool:
        """Other libraries' reads are not seen, and an index of -1 could take them out of bounds."""
        is_harmless = is_tensor(view.array) or "float" in view.dtype
        return is_harmless and not any(memory.overlap(view, own) for own in self._journal.read)

    def seconds(self, run: Run, bench: Bench) -> float:
        """The time of one whole run on the GPU, from a cold L2."""
        try:
            if all(view.device == HOST for view in self._arguments) and not self._journal.streams:
                return self._seconds_of_launches(run, bench.device)
            own = [stream for device, stream in self._journal.streams if device == bench.device]
            with self._submitting(lambda launch: launching.execute(self._prepare(launch))):
                seconds, self._host_seconds = bench.time_eagerly(
                    run, own or [0], self._host_seconds
                )
            return seconds
        finally:
            self._journal.undo()

    def _seconds_of_launches(self, run: Run, device: int) -> float:
        """With host arrays, all else that a function does is no work of the GPU's."""
        samples = []

        def submit(launch: Launch) -> None:
            if 0 not in launch.grid:
                prepared, effects = self._prepare(launch), effects_of(launch.specialization)
                cubin: Any = launching.backend_of(prepared).prepare(prepared)
                with Bench(launch.arguments.views, device, launch.stream) as bench:
                    timer = bench.timer_of(cubin, launch, effects)
                    samples.append(bench.sample([timer] * 2)[-1])
                launching.execute(prepared)

        with self._submitting(submit):
            run()
        return math.fsum(samples)


def each_launch(look: Callable[[Launch], T], run: Run, arguments: list[View]) -> list[T]:
    """What `look` makes of each launch of a run, on the data that the launch gets."""
    found, modes_now = [], modes.current.get()

    def prepare(launch: Launch) -> Launch:
        with modes.changed(backend=modes_now.backend, target=modes_now.target):
            found.append(look(launch))
        return repeater.aside(launch)

    # It runs where its arrays are, since the target that is looked at may not be at hand.
    with choices.tuning, modes.changed(backend=None, target=None):
        (repeater := Repeater(arguments, prepare)).learn(run)
    return found


def _arrays_of(result: Any) -> Iterator[View]:
    for name, leaf in leaves("result", result):
        if isinstance(leaf, int | float | np.number):
            leaf = arrays.require(
                name, np.array([leaf], "float32" if type(leaf) is float else None)
            )
        if isinstance(leaf, View):
            yield leaf
