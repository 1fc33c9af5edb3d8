"""Finds what a function launches, by running it with its launches skipped."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..arrays import View
from ..arrays.torch_state import is_tensor
from ..core import modes
from ..core.backend import Launch
from ..errors import ArgumentError
from . import choices
from .journal import Journal


class _Listing(modes.DryRun):
    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def launch(self, launchable: Any, grid: Any, stream: Any, passed: tuple[Any, ...]) -> None:
        self.launches.append(launchable.describe(grid, stream, passed))

    def operation(self, request: Any, plan: Any, device: int, stream: Any) -> None:
        self.launches += plan.without_storage()

    def function(self, tuner: Any, passed: tuple[Any, ...]) -> Any:
        call = tuner.call(passed)
        return call.run(tuner.choose(call, call.suitable(), may_tune=False))


def launches_of(
    run: Callable[[], Any], arguments: list[View], is_captured: bool = False
) -> list[Launch]:
    """The arguments stay as they are. A function that needs its launches' results may stop early,
    so only an ArgumentError is raised."""
    listing = _Listing()
    if is_captured and not all(is_tensor(view.array) for view in arguments):
        return []  # what else it does would go into the graph
    with (
        _faking() if is_captured else undone(arguments),
        modes.dry_run(listing),
        without_autograd(),
    ):
        try:
            run()
        except Exception as error:
            if isinstance(error, ArgumentError) and not is_captured:
                raise
    return [launch for launch in listing.launches if 0 not in launch.grid]


@contextlib.contextmanager
def undone(arguments: list[View], **options: Any) -> Iterator[None]:
    """New tensors are zeros, so that code which indexes with them stays within bounds."""
    with choices.tuning:
        journal = Journal(arguments, **options)
        try:
            with journal.watching(fill=0):
                yield
        finally:
            journal.undo()


def _faking() -> Any:
    return sys.modules["torch"]._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def without_autograd() -> Any:
    """An op in place would else join a tensor's history once for each run."""
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else contextlib.nullcontext()
