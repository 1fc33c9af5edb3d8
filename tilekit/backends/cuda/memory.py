"""Copies and fills the bytes under a view, on the host or on a GPU. Each call waits for its end."""

import ctypes
import weakref
from dataclasses import replace

from ... import driver
from ...arrays import HOST, View
from . import staging, streams


class _Allocation:
    def __init__(self, device: int, size: int) -> None:
        self.address = driver.get("cuMemAlloc_v2", size)
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: int, address: int) -> None:
    with driver.on_device(device), driver.outside_capture():
        driver.call("cuMemFree_v2", address)


def copy_of(view: View, device: int | None = None) -> View:
    """In the same layout, by default on the same device. It is freed with its last reference."""
    device = view.device if device is None else device
    if device == HOST:
        return staging.host_copies([view])[view]

    def allocate(size: int) -> tuple[int, object]:
        return (own := _Allocation(device, size)).address, own

    with driver.on_device(device), driver.outside_capture():
        copy = staging.mirror(
            [view], device, allocate, staging.copier(streams.choose(None, [view], device))
        )[view]
    return replace(copy, array=None, writable=True)


def copy_back(view: View, copy: View) -> None:
    """Host memory that has not changed is not written, since it may be a read-only mapping."""
    if view.device >= 0:
        with driver.on_device(view.device), driver.outside_capture():
            staging.copier(streams.home(view))(view.address, copy.address, view.span)
    elif (as_bytes(view).on_host() != as_bytes(copy).on_host()).any():
        ctypes.memmove(view.address, copy.address, view.span)


def fill(view: View, byte: int) -> None:
    if view.device == HOST:
        ctypes.memset(view.address, byte, view.span)
    elif view.span:
        with driver.on_device(view.device), driver.outside_capture():
            driver.call("cuMemsetD8Async", view.address, byte, view.span, streams.home(view))
            wait(view.device, streams.home(view))


def wait(device: int, stream: int) -> None:
    with driver.on_device(device), driver.outside_capture():
        if not driver.is_capturing(stream):
            driver.call("cuStreamSynchronize", stream)


def as_bytes(view: View) -> View:
    return replace(view, shape=(view.span,), strides=(1,), dtype="uint8", owner=(view.owner,))


def overlap(a: View, b: View) -> bool:
    return a.device == b.device and -b.span < b.address - a.address < a.span and a.span * b.span > 0
