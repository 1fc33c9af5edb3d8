"""Runs the checks as a launch goes."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..interpreter.group import Group, Launch
from ..interpreter.memory.footprint import Footprint, Touch
from ..interpreter.memory.tiles import Tiles
from ..interpreter.observer import Observer
from ..interpreter.ops.access import ADDRESS_ROLES, locator
from ..interpreter.plan import Plan
from ..ir import Location, Op
from ..ir.elements import Array
from ..ir.kinds import ACCESSES, LOADS, WRITES
from . import bounds
from .findings import Finding, SanitizerError, first
from .races import Races
from .taint import GRAVE, Taint, Taints, worst


def _raise(finding: Finding) -> None:
    raise SanitizerError(finding)


class Sanitizer(Observer):
    """`unwritten` names the arguments that must be written whole. True: all that are written.

    `seen` receives the names that it could have chosen from.
    """

    def __init__(
        self,
        unwritten: bool | Collection[str] = False,
        on_finding: Callable[[Finding], None] = _raise,
        seen: set[str] | None = None,
    ) -> None:
        self._unwritten, self._on_finding = unwritten, on_finding
        self._seen = set() if seen is None else seen

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        self._launch, self._written = launch, written
        self._taints = Taints(plan)
        self._races = Races(launch, plan, written, self._report)
        self._locators = {op: locator(op) for op in plan.ops if op.name in ACCESSES}
        self._last_writer: dict[int, Op] = {}

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if op.name == "assert":
            self.branch(op, group, op.operands[0].slot)
        elif op in self._locators:
            self._access(op, group, operands)

    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        assert group.taints is not None
        if not results:
            return
        if op in self._locators:
            taint = self._loaded
        else:
            taint = self._taints.of_result(op, operands, _taints(group, op))
        for value in op.results:
            group.taints[value.slot] = taint

    def branch(self, op: Op, group: Group, condition: int) -> None:
        assert group.taints is not None
        self._check_taint(group.taints[condition], GRAVE, "a branch", op, group)

    def finish(self) -> None:
        for buffer in self._launch.memory.buffers[1:]:
            names = {buffer.name, re.split(r"[\[.]", buffer.name)[0]}  # a list or tuple as a whole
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

    def _report(
        self, kind: str, message: str, op: Op | None, block: int | None, **details: Any
    ) -> None:
        place = None if block is None else self._launch.block(block)
        location = op.location if op else Location()
        self._on_finding(Finding(kind, message, self._launch.name, location, place, **details))

    def _access(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        footprint = self._locators[op](self._launch.memory, operands)
        mask = footprint.mask()
        self._check_address(op, group, footprint, mask)
        touches: list[Touch] = []
        if isinstance(footprint, Tiles):
            violations = bounds.of_tiles(footprint)
            owners = self._launch.memory.owners(operands[0])
            if any(buffer.address in self._races.shadows for buffer, _ in owners):
                touches = list(footprint.touches())
        else:
            touches = list(footprint.touches())
            violations = bounds.of_pointers(op, operands, footprint, touches)
        for message, lane, buffer, element in violations:
            message += f" (the argument has shape {buffer.shape})"
            self._report(
                "out-of-bounds",
                message,
                op,
                group.blocks[lane],
                argument=buffer.name,
                index=element,
            )
            break
        if op.name in WRITES:
            self._last_writer.update({touch.buffer.address: op for touch in touches})
            stored = _masked(worst(*_taints(group, op, "value", "expected")), mask)
            self._check_taint(stored, GRAVE, "a store", op, group, footprint)
        if touches:
            self._races.access(op, group, footprint.shape, touches)
        self._loaded = self._of_skipped(op, group, mask)

    def _check_address(
        self, op: Op, group: Group, footprint: Footprint, mask: Array | None
    ) -> None:
        taints = _taints(group, op, *ADDRESS_ROLES)
        if isinstance(footprint, Tiles):
            lanes = (1,) * len(footprint.shape)
            taint = worst(*(t.reshape(len(t), -1).max(1) for t in taints if t is not None))
            taint = None if taint is None else taint.reshape(-1, *lanes)
        else:
            taint = worst(_masked(worst(*taints), mask), *_taints(group, op, "mask"))
        self._check_taint(taint, 1, "an address", op, group, footprint)

    def _of_skipped(self, op: Op, group: Group, mask: Array | None) -> Taint:
        """The taint of the elements that an access left out."""
        view = op.attributes.get("view")
        if mask is None or not op.results or (view and view.padding):
            return None
        if op.named("padding", "expected"):
            return _masked(worst(*_taints(group, op, "padding", "expected")), ~mask)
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
    ) -> None:
        if taint is None or not (bad := taint >= threshold).any():
            return
        lane, number, *address = first(bad, taint, *(footprint.addresses() if footprint else ()))
        details: dict[str, Any] = {}
        if address:
            buffer = self._launch.memory.owner(address[0])
            offset = (address[0] - buffer.address) // buffer.itemsize + address[1]
            details = {"argument": buffer.name, "index": buffer.index(offset)}
        kind, what, origin = self._taints.origins[number]
        self._report(
            kind,
            f"{what} reaches {effect}",
            op,
            group.blocks[lane],
            other_location=origin.location,
            **details,
        )


def _taints(group: Group, op: Op, *roles: str) -> list[Taint]:
    assert group.taints is not None
    return [group.taints[value.slot] for value in (op.named(*roles) if roles else op.operands)]


def _masked(taint: Taint, mask: Array | None) -> Taint:
    return taint if taint is None or mask is None else taint * mask
