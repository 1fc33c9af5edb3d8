"""What the sanitizer reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import TilekitError
from ..interpreter.group import Grid
from ..ir import Location
from ..ir.elements import Array


@dataclass(frozen=True)
class Finding:
    kind: str
    """One of out-of-bounds, undefined-value, race, overflow, assumption and unwritten."""
    message: str
    kernel: str
    location: Location
    block: Grid | None
    argument: str | None = None
    index: tuple[int, ...] | None = None
    other_location: Location | None = None
    """The earlier access of a race, or the op that made a bad value."""
    other_block: Grid | None = None

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.message}"]
        if self.argument is not None:
            element = "" if self.index is None else f", element {self.index}"
            lines.append(f"argument `{self.argument}`{element}")
        block = "" if self.block is None else f"block {self.block} of "
        lines += [f"in {block}kernel {self.kernel}:", str(self.location)]
        if self.other_location is not None:
            other = f"and in block {self.other_block}:" if self.other_block else "It came from:"
            lines += [other, str(self.other_location)]
        return "\n".join(lines)


class SanitizerError(TilekitError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


Report = Callable[..., None]
"""Takes a kind, a message, an op, a block's number, and further fields of a Finding."""


def first(mask: Array, *tiles: Any) -> list[int]:
    """The lane of a mask's first true element, then each tile's value there."""
    mask, *full = np.broadcast_arrays(mask, *tiles)
    place = np.unravel_index(mask.argmax(), mask.shape)
    return [int(place[0]), *(int(tile[place]) for tile in full)]
