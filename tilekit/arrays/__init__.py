"""Arrays and streams of every library. Only the adapters here know one library from another."""

from .holding import Watch, write_marks, written_addresses
from .libraries import describe, require
from .spec import ArraySpec
from .streams import parse_stream
from .torch_state import is_tracing, untraced
from .view import HOST, NOWHERE, Library, Stream, View, contiguous, overlapping, place_name

__all__ = [
    "HOST",
    "NOWHERE",
    "ArraySpec",
    "Library",
    "Stream",
    "View",
    "Watch",
    "contiguous",
    "describe",
    "is_tracing",
    "overlapping",
    "parse_stream",
    "place_name",
    "require",
    "untraced",
    "write_marks",
    "written_addresses",
]  # fmt: skip
