"""What the sanitizer reports, and to whom."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import TilekitError
from ..interpreter.group import Grid, Launch
from ..ir import Location, Op
from ..ir.elements import Array


class Kind(NamedTuple):
    summary: str
    cause: str
    cure: str


KINDS = {
    "out-of-bounds": Kind(
        "An access outside its array or slice",
        "An unchecked access, a whole tile or a slice lies outside what it belongs to.",
        "Mask the access or leave check_bounds on, and check that indices count tiles.",
    ),
    "undefined-value": Kind(
        "An undefined value that has an effect",
        "Undetermined padding or an undefined result reaches a store, an address or a branch.",
        "Set padding_mode, or remove the value with ct.where before it is used.",
    ),
    "uninitialized": Kind(
        "Memory that nobody wrote has an effect",
        "An element of an empty allocation is used before any kernel or the host wrote it.",
        "Fill the array first, or leave the element out.",
    ),
    "race": Kind(
        "Accesses to one element that nothing orders",
        "Two blocks or launches touch an element, one writes it, and either may come first.",
        "Give each block elements of its own, use atomics, or wait for the other access.",
    ),
    "overflow": Kind(
        "Integer overflow that decides an address, a mask or a branch",
        "Integer arithmetic wraps, and the result steers the kernel.",
        "Compute in int64, or use ct.wrapping_* where wrapping is meant.",
    ),
    "assumption": Kind(
        "Something that the compiler assumes is false",
        "A value given to assume_divisible_by is not divisible, or a range's step is not positive.",
        "Remove the assumption, or make it hold.",
    ),
    "unwritten": Kind(
        "Output elements that no block wrote",
        "An array that should be written whole keeps some of its old elements.",
        "Check the grid, and round its size up with ct.cdiv.",
    ),
}


@dataclass(frozen=True)
class Finding:
    kind: str
    """One of KINDS."""
    message: str
    kernel: str
    location: Location
    block: Grid | None
    argument: str | None = None
    index: tuple[int, ...] | None = None
    other_location: Location | None = None
    """The earlier access of a race, or the op that made a bad value."""
    other_block: Grid | None = None
    seed: int | None = None
    """The `tilekit.schedule` that it was found under."""
    equal_values: bool = False
    """Whether this is a race between two stores of the same value."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two findings of one bug, whatever their blocks, elements and order."""
        places = self.location, self.other_location or ()
        lines = frozenset(tuple((frame.file, frame.line) for frame in place) for place in places)
        return self.kind, self.kernel, self.argument and parameter_of(self.argument), lines

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.message}"]
        if self.argument is not None:
            element = "" if self.index is None else f", element {self.index}"
            lines.append(f"argument `{self.argument}`{element}")
        block = "" if self.block is None else f"block {self.block} of "
        order = "" if self.seed is None else f", under tilekit.schedule({self.seed})"
        lines += [f"in {block}kernel {self.kernel}{order}:", str(self.location)]
        if self.other_location is not None:
            other = f"and in block {self.other_block}:" if self.other_block else "It came from:"
            lines += [other, str(self.other_location)]
        return "\n".join(lines)


class SanitizerError(TilekitError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Judge(Protocol):
    def waives(self, kind: str, kernel: str, location: Location) -> bool: ...

    def report(self, finding: Finding) -> bool:
        """Whether the finding is waived. Raises to stop the launch."""


class Reporter:
    """Makes the findings of one launch. Each goes to the judge once."""

    def __init__(self, launch: Launch, judge: Judge, remarks: Mapping[Location, str]) -> None:
        self._launch, self._judge, self._remarks = launch, judge, remarks
        self._verdicts: dict[tuple[object, ...], bool] = {}

    def waives(self, kind: str, location: Location) -> bool:
        return self._judge.waives(kind, self._launch.name, location)

    def __call__(
        self, kind: str, message: str, op: Op | None, block: int | None, **details: Any
    ) -> bool:
        """Whether the finding is waived. `details` are further fields of a Finding."""
        launch, other = self._launch, details.get("other_location")
        argument = parameter_of(details.get("argument", ""))
        key = kind, op, other, argument, details.get("equal_values")
        if key not in self._verdicts:
            location = op.location if op else Location()
            if remark := self._remarks.get(location) or (other and self._remarks.get(other)):
                message += f". {remark}"
            place = None if block is None else launch.block(block)
            self._verdicts[key] = self._judge.report(
                Finding(kind, message, launch.name, location, place, seed=launch.seed, **details)
            )
        return self._verdicts[key]


def parameter_of(argument: str) -> str:
    """The name of the list, tuple or dataclass that holds an argument, or else its own."""
    return re.split(r"[\[.]", argument)[0]


def first(mask: Array, *tiles: Any) -> list[int]:
    """The lane of a mask's first true element, then each tile's value there."""
    mask, *full = np.broadcast_arrays(mask, *tiles)
    place = np.unravel_index(mask.argmax(), mask.shape)
    return [int(place[0]), *(int(tile[place]) for tile in full)]
