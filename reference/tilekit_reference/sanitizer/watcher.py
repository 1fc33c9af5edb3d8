"""Runs the checks as a launch goes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..interpreter.group import Group, Launch
from ..interpreter.memory.footprint import Footprint
from ..interpreter.memory.tiles import Tiles
from ..interpreter.observer import Observer
from ..interpreter.ops.access import ADDRESS_ROLES
from ..interpreter.plan import Plan
from ..ir import Op
from ..ir.elements import Array, unsigned
from ..ir.kinds import ATOMICS, LOADS, STORES, WRITES
from . import bounds
from .analysis import analyse
from .contents import Cause, FindAllocation
from .early_start import CONTROLS, EarlyStart
from .findings import Judge, Reporter, first, parameter_of
from .propagation import CLEAN, Taint, worst
from .races import Races
from .taint import GRAVE, UNBOUNDED, Origin, Taints, hardened
from .undefined_memory import Access, UndefinedMemory


class Sanitizer(Observer):
    """`unwritten` names the arguments that must be written whole. True: all that are written.

    `seen` receives the names that it could have chosen from.
    """

    keeps_notes = True
    looks_at_unused_results = False

    def __init__(
        self,
        judge: Judge,
        find_allocation: FindAllocation,
        unwritten: bool | Collection[str] = False,
        seen: set[str] | None = None,
    ) -> None:
        self._judge, self._find_allocation, self._unwritten = judge, find_allocation, unwritten
        self._seen = set() if seen is None else seen

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        launch.memory.forgiving = True
        self._launch, self._written, self._analysis = launch, written, analyse(plan)
        self._locators = self._analysis.locators
        self._report = Reporter(launch, self._judge, self._analysis.remarks)
        self._taints = Taints(self._analysis, self._report)
        plain = self._analysis.accessed_plainly(launch.memory.buffers[1:])
        self._races = Races(launch, list(self._locators), written, plain, self._report)
        self._early_start = EarlyStart(launch, self._report)
        self._undefined = UndefinedMemory(launch.memory, self._find_allocation)
        self._last_writer: dict[int, Op] = {}
        self._missed_an_item = False

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if op in self._locators:
            self._before_access(op, group, operands)
        elif op.name in CONTROLS:
            self._early_start.control(op, group)
        elif op.name == "assert":
            self._check_taint(self._of(group, op)[0], GRAVE, "a branch", op, group)

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        if op in self._locators:
            taint = self._after_access(op, group, operands, results)
        elif results:
            taint = self._taints.of_result(op, operands, self._of(group, op))
        for value in op.results:
            group.notes[self][value.slot] = taint

    def branch(self, op: Op, group: Group, condition: int) -> None:
        effect = "a loop's trip count" if op.name == "for" else "a branch"
        self._check_taint(group.notes[self][condition], 1, effect, op, group)
        # The step is alive here, since the end of the loop's body reads it.
        if op.name == "for" and (step := group.values[op.operands[2].slot]) is not None:
            self._check_step(op, group, step)

    def finish(self) -> None:
        self._early_start.finish(self._races.shadows, self._find_allocation)
        for buffer in self._launch.memory.buffers[1:]:
            names = {buffer.name, parameter_of(buffer.name)}
            self._seen.update(names)
            if isinstance(self._unwritten, bool):
                wanted = self._unwritten and buffer.address in self._written
            else:
                wanted = not names.isdisjoint(self._unwritten)
            if wanted and not buffer.is_table and (missed := self._races.unwritten(buffer)).any():
                index = tuple(map(int, np.unravel_index(missed.argmax(), missed.shape)))
                message = f"no block wrote {missed.sum()} of the {missed.size} elements"
                op = self._last_writer.get(buffer.address)
                self._report("unwritten", message, op, None, argument=buffer.name, index=index)

    def _of(self, group: Group, op: Op, *roles: str) -> list[Taint]:
        taints = group.notes[self]
        return [taints[value.slot] for value in (op.named(*roles) if roles else op.operands)]

    def _check_step(self, op: Op, group: Group, step: Array) -> None:
        if (bad := step == 0 if op.attributes["unsigned"] else step <= 0).any():
            lane, value = first(bad, step)
            message = (
                f"range() has step {value}, and the compiler assumes that a step is positive. To"
                " count down, use a while loop, or subtract a counter that goes up"
            )
            self._report("assumption", message, op, group.blocks[lane])

    def _before_access(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        locate, memory = self._locators[op], self._launch.memory
        footprint = locate(memory, operands)
        buffers = [buffer for buffer, _ in memory.owners(operands[0])]
        self._access = access = Access(locate, operands, footprint, buffers)
        mask = footprint.mask()
        picked = self._check_address(op, group, footprint, mask)
        violation = next(bounds.violations(op, operands, footprint), None)
        if violation and not (self._missed_an_item and violation.buffer is memory.buffers[0]):
            self._missed_an_item |= violation.buffer.is_table
            message, lane, buffer, index = violation
            message += f" (the argument has shape {buffer.shape})"
            block = group.blocks[lane]
            self._report("out-of-bounds", message, op, block, argument=buffer.name, index=index)
        self._early_start.access(op, group, footprint, buffers)
        self._spoiled: list[tuple[Cause, Array]] = []
        held = None if op.name in STORES else self._of_memory(op, group, access)
        if op.name in WRITES:
            self._last_writer.update({buffer.address: op for buffer in buffers})
            stored = _masked(worst(*self._of(group, op, "value", "expected")), mask)
            self._spoil(op, self._check_taint(stored, GRAVE, "a store", op, group, footprint))
        if op.name not in ATOMICS:
            value = operands[op.positions("value")[0]] if op.name in STORES else None
            self._races.access(op, group, footprint, buffers, value)
        # The padding of a tile that lies outside is the same bug again.
        skipped = None if violation else self._of_skipped(op, group, mask)
        self._loaded = worst(picked, held, skipped)

    def _after_access(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> Taint:
        access = self._access
        if op.name in ATOMICS:
            expected = [unsigned(operands[position]) for position in op.positions("expected")]
            wrote = unsigned(results[0]) == expected[0] if expected else None
            self._races.access(op, group, access.footprint, access.buffers, wrote=wrote)
        if op.name in WRITES:
            self._undefined.record(access, self._spoiled)
        elif self._missed_an_item and access.buffers[0].is_table:
            # An item that a list lacks goes on as an empty array, of which no more is said.
            mask = access.footprint.mask()
            group.values[op.results[0].slot] = results[0] if mask is None else results[0] * mask
        return self._loaded

    def _of_memory(self, op: Op, group: Group, access: Access) -> Taint:
        """The taint of what memory holds. An atomic update stores what it makes of that."""
        taint = None
        for buffer, cause, where in self._undefined.causes(access):
            own = self._taints.mark(where, cause.kind, f"`{buffer.name}`, {cause.what},", op)
            taint = worst(taint, own)
            if op.name in LOADS or op.attributes.get("mode") == "xchg":
                continue
            if cause.kind == "uninitialized":
                effect = "an atomic update"
                self._spoil(op, self._check_taint(own, GRAVE, effect, op, group, access.footprint))
            else:
                self._spoiled.append((cause, where))
        return taint

    def _spoil(self, op: Op, waived: list[tuple[Origin, Array]]) -> None:
        """A waiver excuses the store of an undefined value, and not what is done with it later."""
        for origin, where in waived:
            if origin.kind in ("undefined-value", "uninitialized"):
                line = "".join(f" at {frame.file}:{frame.line}" for frame in op.location[:1])
                what = f"where kernel {self._launch.name} stored an undefined value{line}"
                self._spoiled.append((Cause("undefined-value", what), where))

    def _check_address(
        self, op: Op, group: Group, footprint: Footprint, mask: Array | None
    ) -> Taint:
        """Reports a suspect address, unless it is safe to load from: that taints the result."""
        taints, safe = self._of(group, op, *ADDRESS_ROLES), None
        if isinstance(footprint, Tiles):
            layout, sparse = [1] * len(footprint.shape), footprint.view.sparse_axis
            if sparse is not None and op.name in LOADS and not footprint.unchecked[sparse]:
                safe = taints.pop(len(taints) - len(layout) + sparse)
                if safe is not None:
                    safe = np.moveaxis(safe.reshape(len(safe), -1, *layout[1:]), 1, sparse + 1)
            taint = worst(*(t.reshape(len(t), -1).max(1) for t in taints if t is not None))
            taint, of_mask = None if taint is None else taint.reshape(-1, *layout), None
        else:
            taint, of_mask = _masked(worst(*taints), mask), worst(*self._of(group, op, "mask"))
        if op in self._analysis.checked_gathers and taints[0] is None:
            safe, taint, of_mask = worst(taint, of_mask), None, None
        elif op.name in LOADS and taint is not None:
            is_clipped = taint & UNBOUNDED == 0
            safe = worst(safe, np.where(is_clipped, taint, CLEAN))
            taint = np.where(is_clipped, CLEAN, taint)
        self._check_taint(taint, 1, "an address", op, group, footprint)
        self._check_taint(of_mask, 1, "a mask or a bounds check", op, group, footprint)
        return hardened(safe) if safe is not None and safe.any() else None

    def _of_skipped(self, op: Op, group: Group, mask: Array | None) -> Taint:
        """The taint of the elements that an access left out."""
        view = op.attributes.get("view")
        if mask is None or not op.results or (view and view.padding):
            return None
        if op.named("padding", "expected"):
            return _masked(worst(*self._of(group, op, "padding", "expected")), ~mask)
        what = "undetermined padding (set padding_mode, or mask it off)"
        what = what if op.name in LOADS else "the result of a masked-off atomic"
        return self._taints.mark(~mask, "undefined-value", what, op)

    def _check_taint(
        self,
        taint: Taint,
        threshold: int,
        effect: str,
        op: Op,
        group: Group,
        footprint: Footprint | None = None,
    ) -> list[tuple[Origin, Array]]:
        """Reports each origin among the marks, and returns the waived ones with their elements."""
        waived = []
        while taint is not None and (mark := int(taint.max())) >= threshold:
            bad = taint == mark
            taint = np.where(bad, CLEAN, taint)
            lane, *address = first(bad, *(footprint.addresses() if footprint else ()))
            origin = self._taints.origin(mark)
            details: dict[str, Any] = {}
            if origin.op is not op:
                details["other_location"] = origin.op.location
            if address:
                buffer = self._launch.memory.owner(address[0])
                offset = (address[0] - buffer.address) // buffer.itemsize + address[1]
                details |= {"argument": buffer.name, "index": buffer.index(offset)}
            picks = origin.kind == "overflow" and mark >= GRAVE
            message = f"{origin.what}{' picks a value that' * picks} reaches {effect}"
            if self._report(origin.kind, message, op, group.blocks[lane], **details):
                waived.append((origin, bad))
        return waived


def _masked(taint: Taint, mask: Array | None) -> Taint:
    return taint if taint is None or mask is None else taint * mask
