"""What a launch that is repeated must do for its arrays each time."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from ..errors import ArgumentError
from .view import View

written_addresses = ContextVar[list[int] | None]("tilekit.written_addresses", default=None)
"""If it holds a list, that receives the address of each array that a kernel may write."""


def write_marks(outputs: Sequence[View]) -> list[tuple[Callable[..., None], list[Any]]]:
    """Each function must be called with its arrays whenever a kernel writes them."""
    return [
        (mark, [view.array for view in outputs if view.library is library])
        for library in {view.library for view in outputs}
        if (mark := library.mark_written())
    ]


class Watch:
    """Notices when memory is moved or freed under the views that hold it."""

    def __init__(self, views: Sequence[View]) -> None:
        found = {view: probe for view in views if (probe := view.library.base_address(view))}
        self._views, self.probes = list(found), list(found.values())
        self.addresses = [probe() for probe in self.probes]

    def check(self) -> None:
        for view, probe, address in zip(self._views, self.probes, self.addresses, strict=True):
            if probe() != address:
                raise ArgumentError(
                    f"The storage of argument `{view.name}` was freed or resized after `bind`."
                    " Bind again."
                )
