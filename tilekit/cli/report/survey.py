"""What one launch did: bytes moved by each line, and the blocks that touched each element."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tilekit_reference.interpreter.group import Launch
from tilekit_reference.interpreter.memory.space import Buffer
from tilekit_reference.interpreter.plan import Plan
from tilekit_reference.interpreter.tracing import AccessRecorder
from tilekit_reference.ir import Op
from tilekit_reference.ir.kinds import LOADS, STORES
from tilekit_reference.sanitizer import Finding
from tilekit_reference.sanitizer.shadow import sparse_zeros

from . import pictures

SHARED = -1
"""Marks an element that several blocks touched. Others hold 0, or a block's number plus one."""


class Map(NamedTuple):
    array: str
    shape: tuple[int, ...]
    verb: str
    picture: pictures.Picture


class Survey(AccessRecorder):
    def __init__(self, number: int) -> None:
        super().__init__(self._note, loads=True)
        self.number, self.has_started = number, False
        self.findings: list[Finding] = []
        self.moved: Counter[tuple[str, int, str]] = Counter()
        """Bytes by file, line and verb."""
        self.maps: list[Map] = []
        self._touched: dict[tuple[Buffer, str], np.ndarray] = {}

    def start(self, launch: Launch, plan: Plan, written: set[int]) -> None:
        super().start(launch, plan, written)
        self.kernel, self.grid, self.has_started = launch.name, launch.grid, True
        self.lines = {(f.file, f.line, f.function) for op in plan.ops for f in op.location}

    def _note(self, op: Op, buffer: Buffer, offsets: np.ndarray, blocks: np.ndarray) -> None:
        if buffer.is_table or not len(offsets):
            return
        verbs = ["read"] * (op.name not in STORES) + ["written"] * (op.name not in LOADS)
        for verb in verbs:
            for place in {(frame.file, frame.line) for frame in op.location}:
                self.moved[*place, verb] += len(offsets) * buffer.itemsize
            if (buffer, verb) not in self._touched:
                self._touched[buffer, verb] = sparse_zeros(buffer.span)
            owners, marks = self._touched[buffer, verb], blocks + 1
            before = owners[offsets]
            owners[offsets] = marks
            shared = ((before != 0) & (before != marks)) | (owners[offsets] != marks)
            owners[offsets[shared]] = SHARED

    def draw(self) -> None:
        """Turns the records into pictures, and lets go of them and of the arrays."""
        for (buffer, verb), owners in sorted(self._touched.items(), key=lambda i: i[0][0].address):
            strides = [stride * owners.itemsize for stride in buffer.strides]
            elements = np.lib.stride_tricks.as_strided(owners, buffer.shape, strides)
            self.maps.append(Map(buffer.name, buffer.shape, verb, pictures.draw(elements, verb)))
        self._touched.clear()
        del self.launch
