"""What a cubin with one kernel takes of a multiprocessor, read from its ELF sections."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

_REGISTERS, _FRAME, _THREADS = 0x2F, 0x11, 0x10
_SIZED = 4
"""The one kind of attribute whose value follows its header."""


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int
    threads: int


def _sections(cubin: bytes) -> Iterator[tuple[str, int, int]]:
    (table,), (entry, count, names) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<3H", cubin, 58),
    )
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * entry) for i in range(count)]
    for name, offset, size in headers:
        start = headers[names][1] + name
        yield cubin[start : cubin.index(0, start)].decode(), offset, size


def _attributes(data: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    position = 0
    while position < len(data):
        kind, attribute, size = struct.unpack_from("<BBH", data, position)
        size *= kind == _SIZED
        yield attribute, struct.unpack_from(f"<{size // 4}I", data, position + 4)
        position += 4 + size


def read(cubin: bytes) -> Resources:
    shared = 0
    found: list[tuple[int, tuple[int, ...]]] = []
    for name, offset, size in _sections(cubin):
        if name.startswith(".nv.info"):
            found += _attributes(cubin[offset : offset + size])
        elif name.startswith(".nv.shared.") and not name.startswith(".nv.shared.reserved"):
            shared = size

    def largest(wanted: int) -> int:
        """These hold a symbol and then a value, for the kernel and for each function it calls."""
        return max((words[1] for attribute, words in found if attribute == wanted), default=0)

    threads = next((math.prod(words) for attribute, words in found if attribute == _THREADS), 128)
    return Resources(largest(_REGISTERS), largest(_FRAME), shared, threads)
