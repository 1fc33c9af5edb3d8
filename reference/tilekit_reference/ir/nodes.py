"""Decoded Tile IR: types, values, ops and their places in the source."""

import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .elements import Element


class Frame(NamedTuple):
    file: str
    line: int
    column: int
    function: str

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Location(tuple[Frame, ...]):
    """An op's inlined call chain, innermost frame first."""

    def __str__(self) -> str:
        frames = (
            f'  File "{frame.file}", line {frame.line}, in {frame.function}\n    {frame.text}'
            for frame in reversed(self)
        )
        return "\n".join(frames) or "  (no source location)"


@dataclass(frozen=True)
class Tile:
    element: Element
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.bits // 8

    def __str__(self) -> str:
        return f"tile<{'x'.join(map(str, (*self.shape, self.element)))}>"


@dataclass(frozen=True)
class TensorView:
    """Extents and strides that are None come from operands."""

    element: Element
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]


@dataclass(frozen=True)
class TileView:
    """A partition, strided or gather-scatter view. Tile axis `i` is array axis `axes[i]`."""

    tensor: TensorView
    tile: tuple[int, ...]
    steps: tuple[int, ...]
    axes: tuple[int, ...]
    padding: str | None
    sparse_axis: int | None = None


TOKEN = "token"


@dataclass(eq=False)
class Value:
    type: Any
    slot: int
    op: "Op | None" = None
    number: int = -1
    """What the bytecode calls it."""


@dataclass(eq=False)
class Region:
    arguments: list[Value]
    ops: list["Op"]

    def walk(self) -> Iterator["Op"]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False)
class Op:
    """`roles[i]` names what `operands[i]` is for."""

    name: str
    location: Location
    operands: list[Value] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    span: slice = field(default_factory=lambda: slice(0))
    """Its bytes in the function section."""

    @property
    def type(self) -> Tile:
        """The type of the first result."""
        return self.results[0].type

    def positions(self, *roles: str) -> list[int]:
        return [position for position, role in enumerate(self.roles) if role in roles]

    def named(self, *roles: str) -> list[Value]:
        return [self.operands[position] for position in self.positions(*roles)]

    def set_operands(self, operands: list[tuple[str, Value]]) -> None:
        self.roles = [role for role, _ in operands]
        self.operands = [value for _, value in operands]


@dataclass(eq=False)
class Function:
    name: str
    body: Region
    slots: int = 0
    hints: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The compile options, by architecture and under "default"."""

    def new_value(self, type: Any, op: Op | None = None) -> Value:
        """A value with a slot of its own: the bytecode reuses numbers after a region closes."""
        self.slots += 1
        return Value(type, self.slots - 1, op)
