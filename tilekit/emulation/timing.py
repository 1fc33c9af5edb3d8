"""Tells a program that times its kernels, once, whose times those are."""

import functools
import sys
from types import FrameType

from .patches import Patches

_CLOCKS = frozenset(
    ["time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "default_timer", "timeit"]
)


def install(patches: Patches) -> None:
    patches.callback(note.cache_clear)


@functools.cache
def note() -> None:
    print(
        "tilekit: kernels run in an interpreter here, so any timings printed are the"
        " interpreter's, and say nothing about a GPU.",
        file=sys.stderr,
    )


def note_if_timed() -> None:
    """Looks for a clock in the calls under way: in the main script, or beside `synchronize`."""
    frame: FrameType | None = sys._getframe()
    while frame and not note.cache_info().currsize:
        names = frame.f_code.co_names
        is_users = frame.f_globals.get("__name__") == "__main__" or "synchronize" in names
        if is_users and not _CLOCKS.isdisjoint(names):
            note()
        frame = frame.f_back
