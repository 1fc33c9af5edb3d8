"""Arrays and streams of every library. Only the adapters here know one library from another."""

from .holding import Watch, mark_written, written_addresses
from .libraries import describe, require
from .spec import ArraySpec
from .streams import parse_stream
from .torch_state import is_tracing, untraced
from .view import (
    ALIGNMENT,
    HOST,
    NOWHERE,
    Library,
    Stream,
    View,
    aliases,
    any_bits,
    contiguous,
    overlapping,
    place_name,
)
