"""Observers that record: the value of each source line, and which block touched which element."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import Frame, Op, Tile
from ..ir.elements import Array
from ..ir.kinds import ACCESSES, LOADS, WRITES
from .floats import widen
from .group import Grid, Group, Launch
from .memory.space import Buffer
from .observer import Observer
from .ops import expand
from .ops.access import locator
from .plan import Plan

_ASSIGNMENT = re.compile(r"(\w+)\s*(?::[^=]+)?(?:[-+*/%&|^@]|//|\*\*|<<|>>)?=(?!=)")


@dataclass(frozen=True, eq=False)
class LineValue:
    """What a line computed, or stored. Narrow floats are widened; integers read as signed."""

    kernel: str
    block: Grid
    file: str
    line: int
    function: str
    text: str
    value: np.ndarray

    @property
    def target(self) -> str | None:
        """The variable that the line assigns."""
        match = _ASSIGNMENT.match(self.text)
        return match[1] if match else None

    def __str__(self) -> str:
        return f"block {self.block}, line {self.line}: {self.text}\n{self.value}"


class LineTracer(Observer):
    """A line's value is that of its last op."""

    def __init__(
        self, blocks: Sequence[tuple[int, ...]], on_value: Callable[[LineValue], None]
    ) -> None:
        self._blocks, self._on_value = blocks, on_value

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        width, height, _ = launch.grid
        inside = (
            b for b in self._blocks if all(i < n for i, n in zip(b, launch.grid, strict=True))
        )
        self._numbers = [x + width * (y + height * z) for x, y, z in inside]
        self._used = {value for op in plan.ops for value in op.operands}
        last: dict[tuple[object, ...], tuple[Op, Frame]] = {}
        # The front end puts its own constants and assumptions on whatever line is near.
        for op in sorted(plan.ops, key=lambda op: op.name not in ("constant", "assume")):
            if (op.results or op.name in WRITES) and not op.attributes.get("implicit"):
                for depth, frame in enumerate(op.location):
                    last[frame.file, frame.line, op.location[depth + 1 :]] = op, frame
        self._lines: dict[Op, list[Frame]] = {}
        for op, frame in last.values():
            if not frame.text.startswith(("def ", "@")):
                self._lines.setdefault(op, []).append(frame)

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        if op not in self._lines:
            return
        if results:
            # ct.bid gives three results, and ct.argmax two, of which the kernel keeps one.
            position = next((i for i, value in enumerate(op.results) if value in self._used), 0)
            tile, type = results[position], op.results[position].type
        else:
            (position,) = op.positions("value")
            tile, type = operands[position], op.operands[position].type
        for lane in np.flatnonzero(np.isin(group.blocks, self._numbers)).tolist():
            value, block = _readable(tile, type, lane), group.launch.block(group.blocks[lane])
            for frame in sorted(self._lines[op], key=op.location.index):
                self._on_value(
                    LineValue(
                        group.launch.name,
                        block,
                        frame.file,
                        frame.line,
                        frame.function,
                        frame.text,
                        value,
                    )
                )


def _readable(tile: Array, type: Tile, lane: int) -> Array:
    tile = widen(tile, type.element) if type.element.format else tile
    return np.array(expand(tile, type.shape)[lane % len(tile)])


class AccessRecorder(Observer):
    """Tells `record` of each access: the op, the buffer, and each element's offset and block."""

    def __init__(self, record: Callable[[Op, Buffer, Array, Array], None], loads: bool) -> None:
        self._record, self._loads = record, loads

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        self.launch = launch
        ops = (op for op in plan.ops if op.name in ACCESSES)
        self._locators = {op: locator(op) for op in ops if self._loads or op.name not in LOADS}

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if op in self._locators:
            footprint = self._locators[op](group.launch.memory, operands)
            blocks = group.blocks.reshape(-1, *[1] * len(footprint.shape))
            for touch in footprint.touches():
                selected = touch.select((len(blocks), *footprint.shape), blocks)
                self._record(op, touch.buffer, *selected)
