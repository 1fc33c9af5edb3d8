"""Which bytes of an allocation hold no defined value, from one launch to the next.

The host writes memory unseen. So a mark comes with the bytes that were there when it was made, and
lapses once they have changed.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir.elements import UNSIGNED, Array
from .shadow import sparse_zeros

PAGE = 1 << 14
NEVER_WRITTEN = 1
_PATTERN = np.tile(np.frombuffer(bytes.fromhex("a781db02c5829301"), np.uint8), PAGE // 8)
"""Nearly zero as floats of 16 bits or more, so that a program that got away with it still does."""


class Allocation(NamedTuple):
    owner: Any
    """The object that lives as long as the memory does."""
    data: Array
    """All of its bytes."""

    @property
    def address(self) -> int:
        return self.data.__array_interface__["data"][0]


FindAllocation = Callable[[Any], Allocation | None]


class Cause(NamedTuple):
    kind: str
    what: str


class Contents:
    def __init__(self, allocation: Allocation) -> None:
        self.extent = allocation.address, len(allocation.data)
        size = -(-len(allocation.data) // 8) * 8
        self.marks = sparse_zeros(size, np.uint8)
        """For each byte, 0 or the number of a Cause."""
        self.left = sparse_zeros(size, np.uint8)
        """What an undefined store left in each byte."""
        self.causes: dict[int, Cause] = {}

    def number(self, cause: Cause) -> int:
        known = (number for number, other in self.causes.items() if other == cause)
        number = next(known, min(max(self.causes, default=NEVER_WRITTEN) + 1, 255))
        self.causes[number] = cause
        return number

    def notice_host_writes(self, data: Array, page: int, itemsize: int) -> None:
        # A narrow element may be given its old value by chance. With its neighbours, it is not.
        word = UNSIGNED[{1: 8, 2: 4}.get(itemsize, itemsize)]
        part = slice(page * PAGE, (page + 1) * PAGE)
        marks, now = self.marks[part], data[part]
        then = np.where(marks == NEVER_WRITTEN, _PATTERN[: len(marks)], self.left[part])
        changed = marks != 0
        changed[: len(now)] &= now != then[: len(now)]
        changed[len(now) :] = False
        marks.view(word)[changed.view(word) != 0] = 0


_FOLLOWED: dict[int, Contents] = {}


def any_followed() -> bool:
    return bool(_FOLLOWED)


def find(allocation: Allocation) -> Contents | None:
    contents = _FOLLOWED.get(id(allocation.owner))
    is_current = contents and contents.extent == (allocation.address, len(allocation.data))
    return contents if is_current else None


def follow(allocation: Allocation) -> Contents:
    """Begins a record in which every byte is defined."""
    if (key := id(allocation.owner)) not in _FOLLOWED:
        weakref.finalize(allocation.owner, _FOLLOWED.pop, key, None)
    _FOLLOWED[key] = contents = Contents(allocation)
    return contents


def mark_never_written(allocation: Allocation, what: str) -> None:
    """Fills a new allocation with a pattern, by which the host's writes will show."""
    contents, data = follow(allocation), allocation.data
    whole = len(data) // PAGE * PAGE
    data[:whole].reshape(-1, PAGE)[:], data[whole:] = _PATTERN, _PATTERN[: len(data) - whole]
    contents.marks[:] = NEVER_WRITTEN
    contents.causes[NEVER_WRITTEN] = Cause("uninitialized", what)


def copy_marks(source: Allocation, copy: Allocation) -> None:
    if (old := find(source)) and len(source.data) == len(copy.data):
        new = follow(copy)
        new.marks, new.left, new.causes = old.marks.copy(), old.left.copy(), old.causes.copy()
