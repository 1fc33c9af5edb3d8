"""torch.cuda's memory counters, over the tensors that are on the pretended GPU."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

_GRANULE = 512
"""torch rounds each allocation up to this."""


class Counters:
    def __init__(self) -> None:
        self.current = self.peak = 0

    def reset_peak(self) -> None:
        self.peak = self.current

    def statistics(self) -> dict[str, int]:
        kinds, levels = ("allocated", "active", "requested", "reserved"), vars(self).items()
        return defaultdict(int, {f"{k}_bytes.all.{name}": n for k in kinds for name, n in levels})


counters = Counters()


class Allocation:
    """A storage holds one, so that it is counted for as long as the storage lives."""

    def __init__(self, size: int) -> None:
        self._size, self._counters = -(-size // _GRANULE) * _GRANULE, counters
        counters.current += self._size
        counters.peak = max(counters.peak, counters.current)

    def __del__(self) -> None:
        self._counters.current -= self._size


def functions(total: int) -> dict[str, Callable[..., Any]]:
    """Those of torch.cuda, by name."""
    counters.reset_peak()
    _note.cache_clear()
    readings: dict[str, Callable[[], Any]] = {
        "memory_allocated": lambda: counters.current,
        "memory_reserved": lambda: counters.current,
        "max_memory_allocated": lambda: _note() or counters.peak,
        "max_memory_reserved": lambda: _note() or counters.peak,
        "memory_stats": lambda: _note() or counters.statistics(),
        "mem_get_info": lambda: (max(total - counters.current, 0), total),
        "reset_max_memory_allocated": counters.reset_peak,
        "reset_peak_memory_stats": counters.reset_peak,
    }
    return {name: lambda *_, read=read, **__: read() for name, read in readings.items()}


@cache
def _note() -> Any:
    print(
        'tilekit: peak memory counts the "cuda" tensors that Python code has seen. It leaves out'
        " the temporaries inside torch's own ops and backward passes.",
        file=sys.stderr,
    )
