"""Happens-before between blocks, from their release and acquire operations.

A block's life is cut into epochs, each ended by a release. A release joins the release sequence of
its element, and an acquire of that element comes after every earlier release in the sequence.
These events are only logged until some pair of accesses needs an answer, which in most kernels is
never. Nothing is kept for each pair of blocks, so memory is linear in the events.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..ir.elements import Array


class _Event(NamedTuple):
    """One block's release, or acquire, of some elements in one op."""

    time: int
    block: int
    epoch: int
    sequences: Sequence[int]


class _Search:
    """What is known so far to come before one block. Later questions go on from here."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.epochs: dict[int, int] = {}
        """The latest epoch of each block that was reached."""
        self.pending: deque[tuple[int, float]] = deque()
        """Blocks whose acquires, up to a time, are still to be followed."""
        self.acquires_followed: dict[int, int] = defaultdict(int)
        self.releases_followed: dict[int, int] = defaultdict(int)


class Ordering:
    def __init__(self, blocks: int) -> None:
        self.epochs = np.zeros(blocks, np.int64)
        self._time = 0
        self._latest = np.zeros((2, 3, blocks), np.int64)
        """The time, epoch and one sequence of each block's latest acquire, and of its release."""
        self._log: list[tuple[bool, Array, Array, Array, Array, Array]] = []
        self._acquires: dict[int, list[_Event]] = defaultdict(list)
        self._releases: dict[int, list[_Event]] = defaultdict(list)
        self._times: dict[int, dict[int, list[int]]] = {}
        """For the blocks that were asked about: when each acquired each sequence."""
        self._members: dict[int, list[_Event]] = defaultdict(list)
        self._unsorted: list[_Event] = []
        """Releases that are not yet among the members of their sequences."""
        self._proofs: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        """For a block and epoch: blocks that a search found after it, and from which time."""
        self._search = _Search(-1)

    def note(self, release: bool, blocks: Array, lanes: Array, sequences: Array) -> None:
        """Element `i` of the running op is in `sequences[i]`, and is `blocks[lanes[i]]`'s."""
        if len(lanes):
            starts = np.flatnonzero(np.concatenate([[True], lanes[1:] != lanes[:-1]]))
            own, times = blocks[lanes[starts]], self._time + 2 * lanes[starts] + release
            self._log.append((release, times, own, epochs := self.epochs[own], starts, sequences))
            self._latest[int(release)][:, own] = times, epochs, sequences[starts]

    def end_op(self, blocks: Array, released: bool) -> None:
        self._time += 2 * len(blocks)
        self.epochs[blocks] += released

    def plainly_precede(self, earlier_blocks: Array, epochs: Array, blocks: Array) -> Array:
        """A quick test of many pairs, which settles most: the later block's last acquire took the
        earlier one's last release. Where it says no, `precedes` may still say yes."""
        released_at, epoch, released = self._latest[1][:, earlier_blocks]
        acquired_at, _, acquired = self._latest[0][:, blocks]
        return (
            (released == acquired)
            & (released != 0)
            & (epoch >= epochs)
            & (released_at < acquired_at)
        )

    def precedes(self, earlier_block: int, epoch: int, block: int) -> bool:
        self._read_log()
        releases = self._releases.get(earlier_block, [])
        start = bisect_left(releases, epoch, key=attrgetter("epoch"))
        if start == len(releases) or not self._acquires.get(block):
            return False
        if self._hands_over(releases, start, block, math.inf):
            return True
        if self._search.block != block:
            self._search = _Search(block)
        search, proofs = self._search, self._proofs[earlier_block, epoch]
        search.pending.appendleft((block, math.inf))
        while search.epochs.get(earlier_block, -1) < epoch:
            if not search.pending:
                return False
            between, until = search.pending[0]
            is_proven = between in proofs and proofs[between] <= until
            if is_proven or self._hands_over(releases, start, between, until):
                break
            self._follow(*search.pending.popleft())
        proofs.setdefault(block, self._acquires[block][-1].time)
        return True

    def _hands_over(self, releases: list[_Event], start: int, block: int, until: float) -> bool:
        """Whether a block had, by some time, acquired one of the releases from `start` on."""
        if block not in self._times:
            self._times[block] = defaultdict(list)
            for event in self._acquires.get(block, ()):
                self._note_times(event)
        acquired = self._times[block]
        for position in range(start, len(releases)):
            if (release := releases[position]).time > until:
                break
            for sequence in release.sequences:
                times = acquired.get(sequence, ())
                if bisect_right(times, release.time) < bisect_right(times, until):
                    return True
        return False

    def _follow(self, block: int, until: float) -> None:
        """Takes the search to the releases that a block had acquired by some time."""
        for release in self._unsorted:
            for sequence in set(release.sequences):
                self._members[sequence].append(release)
        self._unsorted.clear()
        search = self._search
        for acquire in _unseen(self._acquires, search.acquires_followed, block, until):
            for sequence in set(acquire.sequences):
                followed = search.releases_followed
                for event in _unseen(self._members, followed, sequence, acquire.time):
                    # The block's own acquires are followed anyway, and a wait releases often.
                    is_new = event.epoch > search.epochs.get(event.block, -1)
                    if is_new and event.block != search.block:
                        search.epochs[event.block] = event.epoch
                        search.pending.append((event.block, event.time))

    def _note_times(self, acquire: _Event) -> None:
        times = self._times[acquire.block]
        for sequence in acquire.sequences:
            times[sequence].append(acquire.time)

    def _read_log(self) -> None:
        for release, *columns, sequences in self._log:
            times, blocks, epochs, starts = (column.tolist() for column in columns)
            ends, numbers = [*starts[1:], len(sequences)], sequences.data
            parts = (
                (numbers[a],) if b == a + 1 else numbers[a:b]
                for a, b in zip(starts, ends, strict=True)
            )
            for event in map(_Event, times, blocks, epochs, parts):
                (self._releases if release else self._acquires)[event.block].append(event)
                if release:
                    self._unsorted.append(event)
                elif event.block in self._times:
                    self._note_times(event)
        self._log.clear()


def _unseen(
    events: dict[int, list[_Event]], seen: dict[int, int], key: int, until: float
) -> Iterator[_Event]:
    own = events.get(key, ())
    while seen[key] < len(own) and own[seen[key]].time <= until:
        seen[key] += 1
        yield own[seen[key] - 1]
