"""Tells the sanitizer of memory that a program has allocated and not written."""

import sys
from types import FrameType
from typing import Any

from tilekit_reference.sanitizer import contents

from ..core import modes
from ..sanitizing import allocations

_LARGEST = 1 << 30
"""Marking a larger array would commit memory that the program may never touch."""
_LIBRARIES = ("tilekit.", "torch.")


def mark(array: Any, function: str) -> None:
    if not modes.is_sanitizing() or not (allocation := allocations.find(array)):
        return
    if len(allocation.data) > _LARGEST or "bool" in str(array.dtype):  # no pattern is a bool
        return
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    contents.mark_never_written(allocation, f"which nobody wrote after {function} at {place}")


def carry_over(source: Any, copy: Any) -> None:
    """A move between devices leaves unwritten what was unwritten."""
    if contents.any_followed() and source.is_contiguous() and source.dtype == copy.dtype:
        old, new = allocations.find(source), allocations.find(copy)
        if old and new:
            contents.copy_marks(old, new)
