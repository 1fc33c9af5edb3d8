"""Counts the FLOPs and bytes of a launch: one more table over the IR."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import Op, Tile
from ..ir.bytecode import decode
from ..ir.effects import parameters_behind
from ..ir.elements import Array
from ..ir.flow import Flow
from ..ir.kinds import ACCESSES, LOADS, STORES, accessed_tile
from .group import Group, Launch
from .memory.space import Buffer
from .memory.tiles import Tiles
from .observer import Observer
from .ops.access import ADDRESS_ROLES, locator
from .plan import BATCH_BYTES, Plan
from .program import Program

_ONE_FLOP = frozenset([
    "addf", "atan2", "cos", "cosh", "divf", "exp", "exp2", "fpowf", "fpowi", "log", "log2", "maxf",
    "minf", "mulf", "remf", "rsqrt", "sin", "sinh", "sqrt", "subf", "tan", "tanh",
])  # fmt: skip
_MOST_LANES = 8192


class Unit(NamedTuple):
    """What decides the rate of an op's arithmetic."""

    is_tensor: bool
    input_bits: int
    sums_in_float32: bool = False
    """Block-scaled products do not count, since no GPU slows them for it."""


def _flops(op: Op) -> tuple[Unit, int]:
    """The unit that does an op's arithmetic, and how much of it one block has."""
    if not op.operands or not isinstance(source := op.operands[0].type, Tile):
        return Unit(False, 0), 0
    plain = Unit(False, source.element.bits)
    if op.name.startswith("mma"):
        tensor = Unit(True, source.element.bits, op.name == "mmaf" and op.type.element.bits == 32)
        is_plain = source.element.name in ("f32", "f64")
        return plain if is_plain else tensor, 2 * op.type.size * source.shape[-1]
    if op.name in ("reduce", "scan") and source.element.format:
        return plain, source.size
    return plain, source.size * (2 if op.name == "fma" else op.name in _ONE_FLOP)


class Meter(Program, Observer):
    """A program that watches itself. It computes only the values that steer it, where it can."""

    def __init__(self, bytecode: bytes, name: str, may_alias: bool) -> None:
        super().__init__(bytecode, name)
        self._may_alias = may_alias
        self.flops: Counter[Unit] = Counter()
        self.lines: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        self._touched: dict[tuple[Buffer, str], Array] = {}
        self._tiles_seen: dict[Op, set[tuple[int, ...]]] = defaultdict(set)

    def _plan(self, observed: bool, exact_mma: bool) -> Plan:
        plan = Plan(decode(self._bytecode), observed=True)
        roles = (*ADDRESS_ROLES, "mask")
        roots = [v for op in plan.ops if op.name in ACCESSES for v in op.named(*roles)]
        steering = plan.flow.influences(
            [*roots, *(b.condition for b in plan.flow.blocks if b.condition)]
        )
        deciding = {op.span.start for op in plan.ops if steering.intersection(op.results)}
        whole = decode(self._bytecode)
        loads = [
            op for op in whole.body.walk() if op.name in ACCESSES and op.span.start in deciding
        ]
        if loads and (self._may_alias or parameters_behind(Flow(whole), loads) & self.written):
            return plan  # what it stores may decide what it does
        for code in plan.code:
            for position, step in enumerate(code.steps):
                if not steering.intersection(step.op.results):
                    code.steps[position] = step._replace(execute=_placeholder(step.op))
        largest = max((value.type.size for value in steering), default=1)
        plan.batch = max(plan.batch, min(BATCH_BYTES // 4 // largest, _MOST_LANES))
        return plan

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        self._work = {op: work for op in plan.ops if (work := _flops(op))[1]}
        self._locators = {op: locator(op) for op in plan.ops if op.name in ACCESSES}

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        lanes = len(group.blocks)
        if op in self._work:
            unit, flops = self._work[op]
            self.flops[unit] += flops * lanes
            self._add(op, "flops", flops * lanes)
        elif op in self._locators:
            verbs = ["read"] * (op.name not in STORES) + ["written"] * (op.name not in LOADS)
            elements = self._touch(op, group, operands, verbs)
            for verb in verbs:
                self._add(op, verb, elements * accessed_tile(op).element.dtype.itemsize)

    def distinct(self, verb: str) -> int:
        """Bytes, counting an element once even where several arguments share it."""
        starts = [
            np.flatnonzero(marks) * buffer.itemsize + buffer.flat.ctypes.data
            for (buffer, own), marks in self._touched.items()
            if own == verb and self._may_alias
        ]
        sizes = [(b.itemsize, marks) for (b, own), marks in self._touched.items() if own == verb]
        if len(starts) < 2:
            return sum(size * int(np.count_nonzero(marks)) for size, marks in sizes)
        widths = np.repeat([size for size, _ in sizes], list(map(len, starts)))
        return int(widths[np.unique(np.concatenate(starts), return_index=True)[1]].sum())

    def _add(self, op: Op, what: str, count: int) -> None:
        for frame in op.location[:1]:
            self.lines[frame.file, frame.line][what] += count

    def _marks(self, buffer: Buffer, verbs: list[str]) -> list[Array]:
        for verb in verbs:
            if (buffer, verb) not in self._touched:
                self._touched[buffer, verb] = np.zeros(buffer.span, bool)
        return [self._touched[buffer, verb] for verb in verbs]

    def _touch(self, op: Op, group: Group, operands: Sequence[Array], verbs: list[str]) -> int:
        """Marks the elements of an access, and counts them."""
        footprint, lanes = self._locators[op](group.launch.memory, operands), len(group.blocks)
        if isinstance(footprint, Tiles) and footprint.view.sparse_axis is None:
            return self._touch_tiles(op, footprint, lanes, verbs)
        count = 0
        for touch in footprint.touches():
            (offsets,) = touch.select((lanes, *footprint.shape))
            count += len(offsets)
            for marks in self._marks(touch.buffer, verbs):
                marks[offsets] = True
        return count

    def _touch_tiles(self, op: Op, tiles: Tiles, lanes: int, verbs: list[str]) -> int:
        """A tile is a box, which many blocks load. Only new boxes are marked."""
        firsts = [np.maximum(origin, 0) for origin in tiles.origins]
        ends = zip(tiles.origins, tiles.shape, tiles.extents, firsts, strict=True)
        lengths = [np.maximum(np.minimum(o + n, extent) - first, 0) for o, n, extent, first in ends]
        start = sum(first * stride for first, stride in zip(firsts, tiles.strides, strict=True))
        columns = [np.broadcast_to(c, lanes) for c in (tiles.base, start, *lengths, *tiles.strides)]
        boxes, seen, rank = np.stack(columns, 1), self._tiles_seen[op], len(lengths)
        for box in set(map(tuple, boxes.tolist())) - seen:
            seen.add(box)
            buffer, shape, strides = tiles.memory.owner(box[0]), box[2 : 2 + rank], box[2 + rank :]
            first = (box[0] - buffer.address) // buffer.itemsize + box[1]
            last = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            if 0 not in shape and 0 <= first <= last < buffer.span:
                for marks in self._marks(buffer, verbs):
                    np.ndarray(shape, bool, marks, first, strides)[...] = True
        return int(boxes[:, 2 : 2 + rank].prod(1).sum())


def _placeholder(op: Op) -> Any:
    """Stands for an op whose results nothing looks at. An axis of length 1 is a broadcast."""
    zeros = [np.zeros((1,) * (1 + len(v.type.shape)), v.type.element.dtype) for v in op.results]
    return lambda *operands: zeros[0] if len(zeros) == 1 else zeros
