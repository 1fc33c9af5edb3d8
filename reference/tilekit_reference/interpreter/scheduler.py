"""Decides which blocks run next, lets waiting blocks step aside, and notices deadlock."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DeadlockError
from ..ir.elements import Array
from .group import Group, Launch
from .machine import advance
from .observer import Observer
from .plan import Code, Plan

_PATIENCE = 256
"""Rounds of a loop that polls memory, and keeps changing, before other blocks get a turn."""


class _Round(NamedTuple):
    """The state of a group at the end of one round of a polling loop."""

    version: int
    state: list[bytes]
    number: int


def batches(count: int, size: int, seed: int | None) -> Iterator[Array]:
    """Block numbers. Seed 0 runs them singly and backwards; others shuffle and vary the size."""
    if seed is None:
        for start in range(0, count, size):
            yield np.arange(start, min(start + size, count))
        return
    order = np.random.default_rng(seed).permutation(count) if seed else np.arange(count)[::-1]
    sizes, start = random.Random(seed), 0
    largest = max(1, min(size, count // 4)) if seed else 1
    while start < count:
        end = start + round(largest ** sizes.random())
        yield order[start:end]
        start = end


class Scheduler:
    def __init__(
        self,
        launch: Launch,
        plan: Plan,
        values: list[Any],
        observers: Sequence[Observer],
        on_finished: Callable[[int], None],
    ) -> None:
        self.on_finished = on_finished
        self.launch, self.plan, self.values, self.observers = launch, plan, values, observers
        self.rounds: dict[tuple[int, int], _Round] = {}
        self.stuck: list[tuple[int, Code, Group]] = []
        """Groups that repeat themselves until memory moves past the given version."""
        self.yielded: deque[Group] = deque()

    def run(self) -> None:
        keepers = [observer for observer in self.observers if observer.keeps_notes]
        for blocks in batches(math.prod(self.launch.grid), self.plan.batch, self.launch.seed):
            notes: dict[object, list[Any]] = {o: [None] * len(self.values) for o in keepers}
            self._drain(Group(self.launch, blocks, self.values.copy(), notes))
            self._resume_waiting()
        while self.yielded:
            self._resume_waiting()
        if self.stuck:
            raise self._deadlock()

    def _resume_waiting(self) -> None:
        for _ in range(len(self.yielded)):
            self._drain(self.yielded.popleft())
        memory = self.launch.memory
        while woken := [group for version, _, group in self.stuck if version != memory.version]:
            self.stuck = [entry for entry in self.stuck if entry[0] == memory.version]
            self._drain(*woken)

    def _drain(self, *groups: Group) -> None:
        """Runs groups until each of their blocks has returned or is waiting."""
        code_at, ready, visit = self.plan.code, list(groups), self.launch.trail.visited.add
        while ready:
            group = ready.pop() if len(ready) == 1 else self._take_earliest(ready)
            code = code_at[group.place]
            visit(group.place)
            successors = advance(group, code, self.observers)
            self.on_finished(0 if successors else len(group.blocks))
            if code.polled is None or not self._steps_aside(group, code):
                ready += successors

    def _take_earliest(self, ready: list[Group]) -> Group:
        ready.sort(key=lambda group: group.place)
        group = ready.pop(0)
        while ready and ready[0].place == group.place:
            if len(group.blocks) + len(ready[0].blocks) > self.plan.batch:
                break
            group.absorb(ready.pop(0), self.plan.code[group.place].live)
        return group

    def _steps_aside(self, group: Group, latch: Code) -> bool:
        assert latch.polled is not None
        version, key = self.launch.memory.version, (group.place, int(group.blocks[0]))
        state = [group.blocks.tobytes(), *(group.values[slot].tobytes() for slot in latch.polled)]
        last = self.rounds.get(key)
        self.rounds[key] = this = _Round(version, state, last.number + 1 if last else 1)
        if last and last.version == version and last.state == state:
            self.stuck.append((version, latch, group))
        elif this.number % _PATIENCE == 0:
            self.yielded.append(group)
        else:
            return False
        return True

    def _deadlock(self) -> DeadlockError:
        waiting = sum(len(group.blocks) for _, _, group in self.stuck)
        _, latch, group = self.stuck[0]
        assert latch.source is not None
        message = f"Deadlock: {waiting} block(s) wait for a write that no block is left to make"
        return DeadlockError(group.describe(latch.source, 0, message))
