"""Keeps Python objects alive for as long as the GPU may use their memory."""

from collections import deque
from typing import Any

from ..support.locks import fork_safe_lock
from .devices import on_device
from .libcuda import call
from .streams import has_happened, is_capturing, outside_capture, record_event

_in_flight: dict[tuple[int, int], deque[tuple[int, Any]]] = {}
"""By device and stream, oldest first: an event, and what must stay alive until it has happened."""
_releasing = fork_safe_lock()


def keep_alive(device: int, stream: int, memory: Any) -> None:
    """Holds a reference until the work now on the stream has ended."""
    with on_device(device):
        if is_capturing(stream):  # a graph's memory is its owner's to keep
            return
        entry = record_event(stream), memory
    release_finished()
    with _releasing:
        _in_flight.setdefault((device, stream), deque()).append(entry)


def release_finished() -> None:
    with _releasing:
        for (device, stream), entries in list(_in_flight.items()):
            with on_device(device), outside_capture():
                while entries and has_happened(entries[0][0]):
                    call("cuEventDestroy_v2", entries.popleft()[0])
            if not entries:
                del _in_flight[device, stream]
