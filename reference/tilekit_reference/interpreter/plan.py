"""Everything about running a kernel that is settled once: steps, lifetimes and batch size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidKernelError
from ..ir import Function, Op, Value
from ..ir.flow import BasicBlock, Edge, Flow
from ..ir.kinds import ATOMICS
from . import hopper
from .ops import GROUPED, PURE, exact_matmul, repeats
from .simplify import simplify
from .waits import Watch, watches

BATCH_BYTES = 2 << 20
"""The size of a batch's largest temporary. Larger ones fall out of the cache, and smaller ones
spend their time in Python."""
_MOST_LANES, _MOST_WAITING_LANES = 8192, 256


class Step(NamedTuple):
    op: Op
    execute: Callable[..., Any]
    takes_group: bool
    operands: Callable[[list[Any]], Sequence[Any]]
    results: tuple[int, ...]
    dead: tuple[int, ...]


class Jump(NamedTuple):
    target: int
    arguments: Callable[[list[Any]], Sequence[Any]]
    parameters: tuple[int, ...]
    needed: tuple[int, ...]
    """The slots that must survive the jump."""


@dataclass
class Code:
    steps: list[Step]
    jumps: list[Jump]
    condition: int | None
    source: Op | None
    live: tuple[int, ...]
    watch: Watch | None = None
    """At the end of a loop that may wait, or never end."""


def _getter(values: Sequence[Value]) -> Callable[[list[Any]], Sequence[Any]]:
    slots = [value.slot for value in values]
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _slots(values: Any) -> tuple[int, ...]:
    return tuple(value.slot for value in values)


def _build(op: Op) -> Callable[..., Any]:
    if builder := PURE.get(op.name) or GROUPED.get(op.name):
        return builder(op)
    raise InvalidKernelError(f"The reference backend cannot run `{op.name}`:\n{op.location}")


def _shows_order(op: Op) -> bool:
    """Without such ops, only a race can tell one order of blocks from another."""
    return op.name in (*ATOMICS, "print_tko") or op.attributes.get("order", "weak") != "weak"


class Plan:
    def __init__(self, function: Function, observed: bool, exact_mma: bool = False) -> None:
        simplify(function, observed)
        self._exact = hopper.choices(function) if exact_mma else {}
        self.flow = flow = Flow(function)
        self.parameters = function.body.arguments
        self.ops = [op for block in flow.blocks for op in block.ops]
        self.initial: list[Any] = [None] * function.slots
        self._fixed = set(self.parameters)
        if not observed:
            self._fold_constants()
        has_factors = not (observed or exact_mma) and repeats.mark_factors(flow)
        self.shares_factors = has_factors and not any(map(_shows_order, self.ops))
        """Whether blocks should run beside those that load the same tiles, out of their order."""
        live = self._live_values()
        self.code = [self._code(block, live) for block in flow.blocks]
        for latch, watch in watches(flow, live):
            self.code[latch.number].watch = watch
        self.batch = self._batch()
        self.multiplies = any(op.name.startswith("mma") for op in self.ops)

    def _fold_constants(self) -> None:
        for block in self.flow.blocks:
            kept = []
            for op in block.ops:
                operands = [self.initial[value.slot] for value in op.operands]
                if (
                    op.name in PURE
                    and op not in self._exact
                    and len(op.results) == 1
                    and all(v is not None for v in operands)
                ):
                    with np.errstate(all="ignore"):
                        self.initial[op.results[0].slot] = _build(op)(*operands)
                    self._fixed.add(op.results[0])
                else:
                    kept.append(op)
            block.ops = kept

    def _varying(self, values: Iterable[Value]) -> set[Value]:
        return {value for value in values if value not in self._fixed}

    def _needed_after(self, edge: Edge, live: dict[BasicBlock, set[Value]]) -> set[Value]:
        return live[edge.target].difference(edge.target.parameters) | self._varying(edge.arguments)

    def _needed_at_end(self, block: BasicBlock, live: dict[BasicBlock, set[Value]]) -> set[Value]:
        needed = self._varying([block.condition] if block.condition else [])
        return needed.union(*(self._needed_after(edge, live) for edge in block.edges))

    def _live_values(self) -> dict[BasicBlock, set[Value]]:
        """What each basic block, or one after it, reads from before its first op, if it varies."""
        live: dict[BasicBlock, set[Value]] = {block: set() for block in self.flow.blocks}
        changed = True
        while changed:
            changed = False
            for block in reversed(self.flow.blocks):
                needed = self._needed_at_end(block, live)
                for op in reversed(block.ops):
                    needed.difference_update(op.results)
                    needed |= self._varying(op.operands)
                changed |= needed != live[block]
                live[block] = needed
        return live

    def _code(self, block: BasicBlock, live: dict[BasicBlock, set[Value]]) -> Code:
        needed, steps = self._needed_at_end(block, live), []
        for op in reversed(block.ops):
            dead = self._varying([*op.operands, *op.results]) - needed
            needed.update(op.operands)
            choice = self._exact.get(op)
            execute = exact_matmul.build(op, choice) if choice else _build(op)
            takes_group = bool(choice) or op.name in GROUPED
            slots = _getter(op.operands), _slots(op.results), _slots(dead)
            steps.append(Step(op, execute, takes_group, *slots))
        jumps = []
        for edge in block.edges:
            arguments, parameters = _getter(edge.arguments), _slots(edge.target.parameters)
            needed = self._needed_after(edge, live)
            jumps.append(Jump(edge.target.number, arguments, parameters, _slots(needed)))
        condition = block.condition.slot if block.condition else None
        return Code(steps[::-1], jumps, condition, block.source, _slots(live[block]))

    def _batch(self) -> int:
        largest = max(
            (
                value.type.size * (8 if value.type.element.name == "f64" else 4)
                for op in self.ops
                for value in (*op.operands, *op.results)
            ),
            default=1,
        )
        waits = any(code.watch and code.watch.polls for code in self.code)
        return max(1, min(BATCH_BYTES // largest, _MOST_WAITING_LANES if waits else _MOST_LANES))
