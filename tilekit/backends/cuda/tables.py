"""The device-side tables through which a kernel reads a list of arrays."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ... import driver
from ...core import convention
from ...core.arguments import ArrayList

_NON_BLOCKING = 1
_captured: dict[tuple[int, bytes], int] = {}


@contextmanager
def uploader(device: int, stream: int) -> Iterator[Any]:
    """Gives a function from a list to its table's address, valid for a launch inside the block."""

    def upload(arrays: ArrayList) -> int:
        rows = [
            [getattr(word, "address", word) for word in row] for row in convention.table(arrays)
        ]
        table = np.array(rows, np.int64).tobytes()
        if driver.is_capturing(stream):
            return _permanent(device, table)
        address = driver.get("cuMemAllocAsync", len(table), stream)
        cleanup.callback(driver.call, "cuMemFreeAsync", address, stream)
        driver.call("cuMemcpyHtoDAsync_v2", address, table, len(table), stream)
        return address

    with ExitStack() as cleanup:
        yield upload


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
