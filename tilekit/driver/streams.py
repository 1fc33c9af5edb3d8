"""Streams, events and graph capture."""

from ctypes import byref, c_int, c_uint64

from .libcuda import call, check, get, library

LEGACY_STREAM = 1
_NOT_READY, _CAPTURE_IMPLICIT = 600, 906
_CAPTURE_RELAXED = 2
_EVENT_WITHOUT_TIMING = 2


def is_capturing(stream: int) -> bool:
    # The legacy stream is never captured, and asking can fail while another stream is.
    if stream <= LEGACY_STREAM:
        return False
    status = c_int()
    call("cuStreamIsCapturing", stream, byref(status))
    return bool(status.value)


class outside_capture:
    """Allows calls that a graph capture in progress would otherwise forbid."""

    def __enter__(self) -> None:
        self._mode = c_int(_CAPTURE_RELAXED)
        self.__exit__()

    def __exit__(self, *error: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self._mode)


def record_event(stream: int) -> int:
    event = get("cuEventCreate", _EVENT_WITHOUT_TIMING)
    call("cuEventRecord", event, stream)
    return event


def has_happened(event: int) -> bool:
    status = library().cuEventQuery(event)
    check("cuEventQuery", 0 if status == _NOT_READY else status)
    return not status


def is_same_stream(a: int, b: int) -> bool:
    return a == b or (a <= LEGACY_STREAM and b <= LEGACY_STREAM)


def order(earlier: int, later: int) -> None:
    """Makes future work on `later` wait for the work already on `earlier`."""
    if is_same_stream(earlier, later):
        return
    if is_capturing(earlier) != is_capturing(later):
        return  # a graph cannot wait for work outside it, nor the other way round
    if min(earlier, later) <= LEGACY_STREAM and _legacy_is_barred():
        if later <= LEGACY_STREAM:
            with outside_capture():
                call("cuStreamSynchronize", earlier)
        return
    event = record_event(earlier)
    call("cuStreamWaitEvent", later, event, 0)
    call("cuEventDestroy_v2", event)


def _legacy_is_barred() -> bool:
    """While any thread captures a blocking stream, touching the legacy one would ruin its graph."""
    return library().cuStreamIsCapturing(LEGACY_STREAM, c_int()) == _CAPTURE_IMPLICIT


def end_capture(stream: int) -> int:
    call("cuStreamEndCapture", stream, graph := c_uint64())
    return graph.value
