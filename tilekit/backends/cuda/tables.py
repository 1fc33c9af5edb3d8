"""The device-side tables through which a kernel reads a list of arrays."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ... import driver
from ...core.arguments import ArrayList

_NON_BLOCKING = 1
_captured: dict[tuple[int, bytes], int] = {}


@contextmanager
def uploader(device: int, stream: int) -> Iterator[Any]:
    """Gives a function from a list to its table's address, valid for a launch inside the block."""

    def table_of(arrays: ArrayList) -> int:
        address = upload(device, stream, words(arrays))
        cleanup.callback(free, device, stream, address)
        return address

    with ExitStack() as cleanup:
        yield table_of


def words(arrays: ArrayList) -> list[int]:
    return [word for view in arrays.views for word in (view.address, *view.shape, *view.strides)]


def upload(device: int, stream: int, words: list[int]) -> int:
    table = struct.pack(f"<{len(words)}q", *words)
    with driver.on_device(device):
        if driver.is_capturing(stream):
            return _permanent(device, table)
        with driver.outside_capture():  # another thread's would forbid this one to allocate
            address = driver.get("cuMemAllocAsync", len(table), stream)
        driver.call("cuMemcpyHtoDAsync_v2", address, table, len(table), stream)
    return address


def free(device: int, stream: int, address: int) -> None:
    with driver.on_device(device), driver.outside_capture():
        if not driver.is_capturing(stream):
            driver.call("cuMemFreeAsync", address, stream)


def _permanent(device: int, table: bytes) -> int:
    """A graph may be replayed at any time, so its tables are never freed."""
    if (device, table) not in _captured:
        with driver.outside_capture():
            address = driver.get("cuMemAlloc_v2", len(table))
            side = driver.get("cuStreamCreate", _NON_BLOCKING)
            driver.call("cuMemcpyHtoDAsync_v2", address, table, len(table), side)
            driver.call("cuStreamSynchronize", side)
            driver.call("cuStreamDestroy_v2", side)
        _captured[device, table] = address
    return _captured[device, table]
