"""A line on the terminal for work that turns out to take seconds."""

import sys
import time
from typing import Self

_QUIET_SECONDS, _REDRAW_SECONDS = 2.0, 0.2


class Progress:
    def __init__(self, title: str, total: int, unit: str = "blocks") -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done, self.shown = 0, False
        self.started = time.monotonic()
        self.due = self.started + _QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def advance(self, count: int) -> None:
        self.done += count
        if (now := time.monotonic()) < self.due:
            return
        self.due = now + _REDRAW_SECONDS
        if sys.stderr and sys.stderr.isatty():
            self.shown = True
            line = f"{self.title}: {self.done}/{self.total} {self.unit}, {now - self.started:.0f} s"
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
