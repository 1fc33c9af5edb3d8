"""Journal: keeps what a function is about to overwrite, so that its run can be undone."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from .. import launching
from ..arrays import View
from ..arrays.torch_state import is_tensor
from ..backends.cuda import cubins, memory, streams
from ..core import convention, modes
from ..core.backend import Launch
from ..core.specialization import Specialization

_MOST_COPIED_TENSOR_BYTES = 1 << 30


@lru_cache(512)
def effects_of(specialization: Specialization) -> Any:
    return cubins.analyse(specialization.export())[1]


class Journal:
    """It is told of the writes of kernels and of torch's ops. It cannot see those of anything
    else, so it copies the arguments at once, except for torch's largest, such as a KV cache."""

    def __init__(self, arguments: list[View], budget: int = _MOST_COPIED_TENSOR_BYTES) -> None:
        self.read: list[View] = []
        self.written: list[View] = []
        """Both hold only memory that the runs did not allocate through torch."""
        self.streams = {(v.device, streams.home(v)): None for v in arguments if v.device >= 0}
        """Each device and stream that the function uses."""
        self._copies: list[tuple[View, View]] = []
        self._new: list[View] = []
        for view in sorted(arguments, key=lambda view: view.span):
            budget -= view.span * is_tensor(view.array)
            if view.writable and (budget >= 0 or not is_tensor(view.array)):
                self.keep(view)

    def keep(self, view: View) -> None:
        if view.span and not any(_covers(kept, view) for kept, _ in self._copies):
            self.wait()
            self._copies.append((view, memory.copy_of(view)))

    def copy_of(self, view: View) -> View | None:
        return next((copy for kept, copy in self._copies if kept is view), None)

    def note(self, read: Iterable[View], written: Iterable[View]) -> None:
        """Of a launch or an op that is about to run."""
        for view, log in (*((v, self.read) for v in read), *((v, self.written) for v in written)):
            if not any(_covers(known, view) for known in (*self._new, *log)):
                log.append(view)
                if log is self.written:
                    self.keep(view)

    def note_launch(self, launch: Launch) -> None:
        arguments, effects = launch.arguments, effects_of(launch.specialization)
        if (device := arguments.device) >= 0:
            self.streams[device, streams.choose(launch.stream, arguments.views, device)] = None
        read = convention.arrays_at(arguments, effects.read)
        self.note(read, convention.outputs(arguments, effects.written))

    def watching_launches(self) -> AbstractContextManager[None]:
        """They are noted, and then run as usual."""
        outer = modes.current.get().submit

        def submit(launch: Launch) -> None:
            if 0 not in launch.grid:
                launch.arguments.require_storage()
                self.note_launch(launch)
            with modes.changed(submit=outer):
                launching.run(launch)

        return modes.changed(submit=submit)

    def wait(self) -> None:
        for place in self.streams:
            memory.wait(*place)

    def undo(self) -> None:
        self.wait()
        for pair in reversed(self._copies):  # where two overlap, the earlier is the true one
            memory.copy_back(*pair)

    @contextmanager
    def watching(self, fill: int | None) -> Iterator[None]:
        """torch's ops are noted too. `fill` is the byte that its uninitialised tensors get."""
        try:
            if "torch" in sys.modules:
                from .torch_accesses import Accesses

            with Accesses(self.note, self._new, fill) if "torch" in sys.modules else nullcontext():
                yield
        finally:
            self._new.clear()


def _covers(outer: View, inner: View) -> bool:
    offset = inner.address - outer.address
    return outer.device == inner.device and 0 <= offset <= outer.span - inner.span
