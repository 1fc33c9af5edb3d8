"""Copies a launch's arrays to the other backend and back, keeping layout, alignment and overlap."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from ... import driver
from ...arrays import HOST, Stream, View, overlapping
from ...arrays.numpy_arrays import NUMPY
from . import streams

_KEPT_ALIGNMENT = 256


def mirror(
    views: list[View],
    device: int,
    allocate: Callable[[int], tuple[int, object]],
    copy: Callable[[int, int, int], object],
) -> dict[View, View]:
    """`allocate` gives an address and its owner. `copy` takes (to, from, size)."""
    copies = {
        view: replace(view, library=NUMPY, device=device, owner=None, stream=None) for view in views
    }
    for group in overlapping(views):
        start = group[0].address
        size = max(view.address + view.span for view in group) - start
        address, owner = allocate(size + _KEPT_ALIGNMENT)
        address += (start - address) % _KEPT_ALIGNMENT
        copy(address, start, size)
        for view in group:
            copies[view].address, copies[view].owner = address + view.address - start, (owner,)
    return copies


def allocate_on_host(size: int) -> tuple[int, object]:
    block = np.empty(size, np.uint8)
    return block.ctypes.data, block


def copier(stream: int) -> Callable[[int, int, int], None]:
    def copy(destination: int, source: int, size: int) -> None:
        driver.call("cuMemcpyAsync", destination, source, size, stream)
        driver.call("cuStreamSynchronize", stream)

    return copy


def download(views: list[View], stream: Stream | None = None) -> dict[View, View]:
    """Host copies of arrays of one device, made after the work pending on them."""
    device = views[0].device
    with driver.on_device(device):
        handle = streams.choose(stream, views, device)
        streams.acquire(views, handle, streams.pending(views, stream, handle))
        return mirror(views, HOST, allocate_on_host, copier(handle))


@contextmanager
def copied_to_host(
    views: list[View], outputs: list[View], stream: Stream | None
) -> Iterator[dict[View, View]]:
    copies, device = download(views, stream), views[0].device
    yield copies
    with driver.on_device(device):
        copy = copier(streams.choose(stream, views, device))
        for view in outputs:
            copy(view.address, copies[view].address, view.span)


@contextmanager
def copied_to_device(
    views: list[View], outputs: list[View], device: int, stream: int
) -> Iterator[dict[View, View]]:
    def allocate(size: int) -> tuple[int, object]:
        address = driver.get("cuMemAlloc_v2", size)
        cleanup.callback(driver.call, "cuMemFree_v2", address)
        return address, None

    copy = copier(stream)
    with ExitStack() as cleanup:
        copies = mirror(views, device, allocate, copy)
        yield copies
        driver.call("cuStreamSynchronize", stream)
        results = mirror([copies[view] for view in outputs], HOST, allocate_on_host, copy)
        for view in outputs:
            view.on_host()[...] = results[copies[view]].on_host()


def host_copies(views: list[View], stream: Stream | None = None) -> dict[View, View]:
    """Copies of arrays that are on one device, or on the host."""
    if views and min(view.device for view in views) >= 0:
        return download(views, stream)
    return mirror(views, HOST, allocate_on_host, ctypes.memmove)
