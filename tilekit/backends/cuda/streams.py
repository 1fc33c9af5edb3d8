"""Which stream a launch goes on, and which others it must be ordered with."""

from collections.abc import Collection, Sequence
from typing import Any

from ... import driver, symbolic
from ...arrays import Library, Stream, View
from ...errors import ArgumentError


def _has_stream(view: View) -> bool:
    return view.device >= 0 and bool(view.stream or view.library.current_stream())


def home(view: View) -> int:
    """The stream on which work on this device array goes by default."""
    if current := view.library.current_stream():
        return symbolic.call(current, view.device)
    return view.stream or 0


def choose(stream: Stream | None, views: Sequence[View], device: int) -> int:
    if stream is None:
        return next(map(home, filter(_has_stream, views)), 0)
    if stream.device not in (None, device):
        raise ArgumentError(
            f"`stream` is on cuda:{stream.device} and the arrays are on cuda:{device}. Pass a"
            " stream of the arrays' device."
        )
    return stream.handle


def pending(views: Sequence[View], named: Stream | None, stream: int) -> list[int]:
    """The other streams that a launch must wait for. Naming one leaves only the declared ones."""
    found = [stream]
    for view in views:
        if view.stream if named else _has_stream(view):
            handle: Any = view.stream if named else home(view)
            if not any(driver.is_same_stream(handle, other) for other in found):
                found.append(handle)
    return found[1:]


def acquire(views: Sequence[View], stream: int, others: Collection[int]) -> None:
    """Makes the stream wait for the other streams, and for the arrays' pending work."""
    for other in others:
        driver.order(other, stream)
    for library, own in _by_library(views).items():
        library.before_use(own, stream)


def release(views: Sequence[View], stream: int, others: Collection[int]) -> None:
    """Makes later work on the other streams, and on the arrays, wait for the stream."""
    for other in others:
        driver.order(stream, other)
    for library, own in _by_library(views).items():
        library.after_use(own, stream)


def _by_library(views: Sequence[View]) -> dict[Library, list[View]]:
    groups: dict[Library, list[View]] = {}
    for view in views:
        groups.setdefault(view.library, []).append(view)
    return groups
