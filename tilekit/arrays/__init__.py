"""Arrays and streams of every library. Only the adapters here know one library from another."""

from .holding import Watch, write_marks
from .libraries import describe, require
from .spec import ArraySpec
from .streams import parse_stream
from .view import HOST, NOWHERE, Library, Stream, View, contiguous, overlapping, place_name

__all__ = [
    "HOST", "NOWHERE", "ArraySpec", "Library", "Stream", "View", "Watch", "contiguous",
    "describe", "overlapping", "parse_stream", "place_name", "require", "write_marks",
]  # fmt: skip
