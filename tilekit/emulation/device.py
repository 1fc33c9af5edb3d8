"""The GPU that a program is told of, with its streams and events, whichever library asks."""

import contextlib
import time
from typing import Any, NamedTuple

from ..errors import TilekitError
from . import timing


class NotServedError(TilekitError, AttributeError, RuntimeError):
    """A program that probes for the feature may expect either of the last two."""

    @classmethod
    def of(cls, what: str) -> "NotServedError":
        return cls(
            f"{what} is not served on the CPU. With a GPU, `tilekit run --compare` and"
            " `pytest --tilekit-compare` check the program without emulating anything."
        )


def not_served(what: str) -> Any:
    """A class, so that annotations and subclasses that name the real one still work."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotServedError.of(what)

    return type(what.rpartition(".")[2], (), {"__new__": refuse})


class Gpu(NamedTuple):
    major: int
    minor: int
    name: str = "tilekit reference backend"
    memory: int = 16 << 30
    multiprocessors: int = 8
    l2_bytes: int = 1 << 20
    shared_bytes: int = 227 << 10


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def synchronize(*args: Any, **kwargs: Any) -> None:
    """All work is done by the time its launch returns."""
    timing.note_if_timed()


class Event:
    __init__ = synchronize = wait = nothing
    time, done = 0.0, True

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        timing.note()
        return (end.time - self.time) * 1e3


class Stream(contextlib.nullcontext[Any]):
    cuda_stream = ptr = priority = 0
    done = True
    wait_stream = wait_event = nothing
    synchronize = synchronize
    null: "Stream"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def query(self) -> bool:
        return True

    def use(self) -> "Stream":
        return self

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    record = record_event
    begin_capture = not_served("Capturing a CUDA graph")


Stream.null = Stream()
