"""What a launch that is repeated must do for its arrays each time."""

from collections.abc import Sequence
from contextvars import ContextVar

from .. import symbolic
from ..errors import ArgumentError
from .view import View

written_addresses = ContextVar[list[int] | None]("tilekit.written_addresses", default=None)
"""If it holds a list, that receives the address of each array that a kernel may write."""


def mark_written(outputs: Sequence[View]) -> None:
    """Tells the arrays' libraries, and a custom op that is running, that a kernel writes them."""
    outputs = [view for view in outputs if not view.is_own]
    for library in dict.fromkeys(view.library for view in outputs):
        if mark := library.mark_written():
            symbolic.run(mark, [view.array for view in outputs if view.library is library])
    addresses = [view.address for view in outputs]
    if outputs and symbolic.is_recording():
        symbolic.effect("if (log := {}.get()) is not None: log += {}", written_addresses, addresses)
    elif (log := written_addresses.get()) is not None:
        log += addresses


class Watch:
    """Notices when memory is moved or freed under the views that hold it."""

    def __init__(self, views: Sequence[View]) -> None:
        probes = ((view, view.library.base_address(view)) for view in views)
        self._watched = [(view, probe, probe()) for view, probe in probes if probe]

    def check(self) -> None:
        for view, probe, address in self._watched:
            if symbolic.call(probe) != address:
                raise ArgumentError(
                    f"The storage of argument `{view.name}` was freed or resized after `bind`."
                    " Bind again."
                )
