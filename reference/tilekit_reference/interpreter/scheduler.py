"""Decides which blocks run next, lets waiting blocks step aside, and notices deadlock."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from ..errors import DeadlockError
from .cycles import Cycle, Probe
from .group import Group, Launch
from .machine import advance
from .observer import Observer
from .order import batches
from .plan import Code, Plan

_PATIENCE, _PATIENCE_OF_A_WAIT = 256, 4
"""Rounds of a loop before other blocks get a turn."""
_MOST_FOLLOW_UPS = 4096
_DIGEST_BYTES_PER_SWEEP = 1 << 16
_SWEEPS_BEFORE_PROBING = 64
_AWAKE = -1


@dataclass(slots=True)
class _Rounds:
    """What one group has done in one loop."""

    count: int = 0
    """Since it last stepped aside."""
    version: int = _AWAKE
    cycle: Cycle | None = None
    """Of its states while memory has had that version."""


class _Parked(NamedTuple):
    group: Group
    latch: Code
    version: int
    """It has nothing new to see until memory moves past this."""
    is_stuck: bool = False
    """Otherwise it may still give up by itself, as a wait with a timeout does."""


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
        self.rounds: dict[tuple[int, int], _Rounds] = defaultdict(_Rounds)
        self.parked: list[_Parked] = []

    def run(self) -> None:
        keepers = [observer for observer in self.observers if observer.keeps_notes]
        started = 0
        for blocks in batches(self.plan, self.launch.grid, self.launch.seed):
            notes: dict[object, list[Any]] = {o: [None] * len(self.values) for o in keepers}
            self._follow(Group(self.launch, blocks, self.values.copy(), notes))
            # Waking everyone after every batch would make a barrier quadratic.
            if (started := started + 1) >= len(self.parked) - started:
                self._sweep()
                started = 0
        if self.parked:
            self._finish()

    def _finish(self) -> None:
        """Every block has started. Runs the parked ones until they end, or all go in circles."""
        memory, cycle = self.launch.memory, Cycle(None)
        changing = [buffer.flat for buffer in memory.buffers if not buffer.is_constant]
        interval = 1 + sum(flat.nbytes for flat in changing) // _DIGEST_BYTES_PER_SWEEP
        waiting = idle = 0
        for sweep in count(1):
            if not self.parked:
                return
            if all(entry.version == memory.version for entry in self.parked):
                if all(entry.is_stuck for entry in self.parked):
                    raise self._deadlock()
                self.parked = [e if e.is_stuck else e._replace(version=_AWAKE) for e in self.parked]
            elif not sweep % (interval * _PATIENCE_OF_A_WAIT):
                # Blocks can also go in circles while they write, as when they trade locks.
                states = [(e.group.place, _state(e.group, e.latch)) for e in self.parked]
                if cycle.repeats((states, [hashlib.sha1(flat.data).digest() for flat in changing])):
                    raise self._deadlock()
            self._sweep()
            waiting, before = sum(len(entry.group.blocks) for entry in self.parked), waiting
            idle = idle + 1 if waiting == before else 0
            if idle >= _SWEEPS_BEFORE_PROBING and not idle & idle - 1:
                self._probe(idle // 4)

    def _probe(self, sweeps: int) -> None:
        """Watching every access is slow, so it is done for a part of a long wait."""
        usual, probe = self.observers, Probe(self.plan.flow)
        self.observers = [*usual, probe]
        for _ in range(sweeps):
            self.parked = [entry._replace(version=_AWAKE) for entry in self.parked]
            self._sweep()
            waiting = [(e.group, e.latch.watch.state) for e in self.parked if e.latch.watch]
            if waiting and probe.repeats(waiting):
                raise self._deadlock()
        self.observers = usual

    def _sweep(self) -> None:
        """Goes the other way each time, since a chain of waits may run either way."""
        entries, self.parked = self.parked[::-1], []
        for entry in entries:
            if entry.version == self.launch.memory.version:
                self.parked.append(entry)
            else:
                self._follow(entry.group)

    def _follow(self, group: Group) -> None:
        """Runs a group, and stays with it while its blocks make way for each other."""
        groups, others = [group], len(self.parked)
        for _ in range(_MOST_FOLLOW_UPS):
            lanes = sum(len(group.blocks) for group in groups)
            self._drain(*groups)
            if not (own := self.parked[others:]):
                return
            has_news = any(_AWAKE != entry.version != self.launch.memory.version for entry in own)
            if not has_news and sum(len(entry.group.blocks) for entry in own) == lanes:
                return
            groups, self.parked[others:] = [entry.group for entry in own], []
        self._drain(*groups)

    def _drain(self, *groups: Group) -> None:
        """Runs groups until each of their blocks has returned or is waiting."""
        code_at, ready, visit = self.plan.code, list(groups), self.launch.trail.visited.add
        while ready:
            group = ready.pop() if len(ready) == 1 else self._take_earliest(ready)
            code = code_at[group.place]
            visit(group.place)
            successors = advance(group, code, self.observers)
            self.on_finished(0 if successors else len(group.blocks))
            if code.watch is None:
                ready += successors
            else:  # a counted loop's last basic block also lets blocks out
                again = code.jumps[0].target
                ready += [g for g in successors if g.place != again or not self._parks(g, code)]

    def _take_earliest(self, ready: list[Group]) -> Group:
        ready.sort(key=lambda group: group.place)
        group = ready.pop(0)
        while ready and ready[0].place == group.place:
            if len(group.blocks) + len(ready[0].blocks) > self.plan.batch:
                break
            group.absorb(ready.pop(0), self.plan.code[group.place].live)
        return group

    def _parks(self, group: Group, latch: Code) -> bool:
        """Called after each round of a watched loop."""
        assert latch.watch is not None
        rounds, version = self.rounds[group.place, int(group.blocks[0])], self.launch.memory.version
        rounds.count += 1
        is_due = rounds.count >= (_PATIENCE_OF_A_WAIT if latch.watch.rereads else _PATIENCE)
        if not (is_due or latch.watch.polls):
            return False
        state, is_quiet = _state(group, latch), rounds.version == version
        if not (is_quiet and rounds.cycle):
            rounds.version, rounds.cycle, is_stuck = version, Cycle(state), False
        else:
            is_stuck = rounds.cycle.repeats(state)
        is_idle = is_stuck or (is_quiet and latch.watch.rereads)
        if is_idle or is_due:
            rounds.count = 0
            if is_stuck or latch.watch.polls:
                self.parked.append(_Parked(group, latch, version if is_idle else _AWAKE, is_stuck))
                return True
        return False

    def _deadlock(self) -> DeadlockError:
        waiting = sum(len(entry.group.blocks) for entry in self.parked)
        group, latch, *_ = min(self.parked, key=lambda entry: entry.group.blocks[0])
        assert latch.source is not None
        message = f"Deadlock: {waiting} block(s) wait for a write that no block is left to make"
        if latch.watch and not latch.watch.polls:
            message = (
                f"Deadlock: {waiting} block(s) repeat a loop that reads nothing new. cuTile moves a"
                " plain load out of a loop, so wait with an atomic, or a load with a memory_order"
            )
        return DeadlockError(group.describe(latch.source, 0, message))


def _state(group: Group, latch: Code) -> list[bytes]:
    assert latch.watch is not None
    return [group.blocks.tobytes(), *(group.values[slot].tobytes() for slot in latch.watch.state)]
