"""Finds the op that makes a NaN or an infinity."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import KernelError
from ..interpreter.floats import widen
from ..interpreter.group import Group, Launch
from ..interpreter.observer import Observer
from ..interpreter.ops.access import locator
from ..interpreter.plan import Plan
from ..ir import Op
from ..ir.elements import Array
from ..ir.kinds import ACCESSES, ELEMENTWISE, WRITES
from .findings import first
from .propagation import CLEAN, Propagation, Taint


class NonfiniteWatcher(Observer):
    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        for what, made in _made(op, operands, results):
            lane, *element = map(int, np.argwhere(made)[0])
            message = f"`{op.name}` made {what} at element {tuple(element)} of its tile"
            raise KernelError(group.describe(op, lane, message))


class StoredNonfiniteWatcher(Observer):
    """Follows each such value until it is stored, or is finite again."""

    keeps_notes = True

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        self._locators = {op: locator(op) for op in plan.ops if op.name in WRITES}
        self._makers: list[tuple[Op, str]] = []
        self._propagate = Propagation()

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if op not in self._locators:
            return
        if (taint := group.notes[self][op.named("value")[0].slot]) is None:
            return
        mask = self._locators[op](group.launch.memory, operands).mask()
        if (stored := taint != 0 if mask is None else (taint != 0) & mask).any():
            lane, mark = first(stored, taint)
            maker, what = self._makers[mark - 1]
            message = group.describe(maker, lane, f"`{maker.name}` made {what}")
            raise KernelError(f"{message}\nIt reaches this store:\n{op.location}")

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        notes, taint = group.notes[self], None
        taints: list[Taint] = [notes[value.slot] for value in op.operands]
        # A comparison is how a kernel deals with such a value.
        if results and op.name not in (*ACCESSES, "cmpf") and any(t is not None for t in taints):
            taint = self._propagate(op, operands, taints)
        for what, made in _made(op, operands, results):
            if (op, what) not in self._makers:
                self._makers.append((op, what))
            mark = np.uint16(self._makers.index((op, what)) + 1)
            # The NaN of inf - inf began as the infinity.
            taint = made * mark if taint is None else np.where(made & (taint == 0), mark, taint)
        for value, result in zip(op.results, results, strict=True):
            own = taint
            if own is not None and value.type.element.format:
                own = np.where(np.isfinite(widen(result, value.type.element)), CLEAN, own)
            notes[value.slot] = own if own is not None and own.any() else None


def _made(
    op: Op, operands: Sequence[Array], results: Sequence[Array]
) -> Iterator[tuple[str, Array]]:
    """Where the result is a NaN, or an infinity, that the operands do not explain."""
    # -inf as a constant or as padding is how kernels mask.
    if not results or op.name in (*ACCESSES, "constant") or not op.type.element.format:
        return
    result = widen(results[0], op.type.element)
    if np.isfinite(result).all():
        return
    typed = zip(operands, (value.type.element for value in op.operands), strict=True)
    inputs = [widen(tile, element) for tile, element in typed if element.format]
    for what, made, explained in [
        ("NaN", np.isnan(result), map(np.isnan, inputs)),
        ("an infinity", np.isinf(result), (~np.isfinite(tile) for tile in inputs)),
    ]:
        for tile in explained:
            made = made & ~_as_seen_by(op, tile, result.ndim)
        if made.any():
            yield what, made


def _as_seen_by(op: Op, mask: Array, rank: int) -> Array:
    """Which results an operand's marked elements could have reached."""
    if op.name in ELEMENTWISE:
        return mask
    return mask.reshape(len(mask), -1).any(axis=1).reshape(-1, *[1] * (rank - 1))
