"""Keeps Python objects alive for as long as the GPU may use their memory."""

import ctypes
from collections import deque
from typing import Any

from ..support.locks import fork_safe_lock
from .devices import on_device
from .libcuda import call, get
from .streams import has_happened, is_capturing, outside_capture, record_event

_in_flight: dict[tuple[int, int], deque[tuple[int, Any]]] = {}
"""By device and stream, oldest first: an event, and what must stay alive until it has happened."""
_in_graphs: dict[int, Any] = {}
"""By a lock that the driver releases when it destroys the graph: what must stay alive till then."""
_NO_DESTRUCTOR_SYNC = _MOVE = 1
_releasing = fork_safe_lock()

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


def keep_alive(device: int, stream: int, memory: Any) -> None:
    """Holds a reference until the work now on the stream has ended."""
    with on_device(device):
        if is_capturing(stream):  # a graph's memory is its owner's to keep
            return
        entry = record_event(stream), memory
    release_finished()
    with _releasing:
        _in_flight.setdefault((device, stream), deque()).append(entry)


def keep_with_graph(stream: int, memory: Any) -> None:
    """Holds a reference for as long as the graph that the stream is captured into, or a copy."""
    release_finished()
    call(
        "cuStreamGetCaptureInfo_v3",
        stream,
        ctypes.c_int(),
        None,
        graph := ctypes.c_uint64(),
        None,
        None,
        None,
    )
    # The driver calls the destructor on its own thread, at any time, so it cannot be Python code.
    lock = _new_lock()
    _take_lock(lock, 0)
    destructor = ctypes.pythonapi.PyThread_release_lock
    token = get("cuUserObjectCreate", lock, destructor, 1, _NO_DESTRUCTOR_SYNC)
    with _releasing:
        _in_graphs[lock] = memory
    call("cuGraphRetainUserObject", graph, token, 1, _MOVE)


def release_finished() -> None:
    with _releasing:
        for lock in [lock for lock in _in_graphs if _take_lock(lock, 0)]:
            del _in_graphs[lock]
            _free_lock(lock)
        for (device, stream), entries in list(_in_flight.items()):
            with on_device(device), outside_capture():
                while entries and has_happened(entries[0][0]):
                    call("cuEventDestroy_v2", entries.popleft()[0])
            if not entries:
                del _in_flight[device, stream]
