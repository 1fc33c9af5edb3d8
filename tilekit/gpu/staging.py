"""Copies a launch's arrays to the other backend and back, keeping layout, alignment and overlap."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from ..arguments import Arguments, ArrayList
from ..arrays import HOST, View, overlapping
from ..errors import ArgumentError
from . import driver, streams

_KEPT_ALIGNMENT = 256


def written_views(arguments: Arguments, written: set[int]) -> list[View]:
    """The arrays behind the written parameters. They must be writable."""
    views, position = [], 0
    for value in arguments.values:
        if isinstance(value, View):
            views += [value] if position in written else []
            position += 2 * len(value.shape)
        elif isinstance(value, ArrayList):
            views += value.views if position in written else []
            position += 1
        position += 1
    for view in views:
        if not view.writable:
            raise ArgumentError(
                f"Argument `{view.name}` is read-only, and kernel {arguments.key.kernel} stores to"
                " it. Pass a writable array, such as a copy."
            )
    return [view for view in views if view.span]


def mirror(
    views: list[View],
    device: int,
    allocate: Callable[[int], tuple[int, object]],
    copy: Callable[[int, int, int], object],
) -> dict[View, View]:
    """`allocate` gives an address and its owner. `copy` takes (to, from, size)."""
    copies = {view: replace(view, device=device, owner=None, stream=None) for view in views}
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


def download(views: list[View], stream: streams.Stream | None = None) -> dict[View, View]:
    """Host copies of arrays of one device, made after the work pending on them."""
    device = views[0].device
    with driver.on_device(device):
        handle = streams.choose(stream, views, device)
        for earlier in streams.pending(views, stream):
            streams.order(earlier, handle)
        return mirror(views, HOST, allocate_on_host, copier(handle))


@contextmanager
def copied_to_host(
    arguments: Arguments, stream: streams.Stream | None, written: set[int]
) -> Iterator[dict[View, View]]:
    outputs, copies = written_views(arguments, written), download(arguments.views, stream)
    yield copies
    with driver.on_device(arguments.device):
        copy = copier(streams.choose(stream, arguments.views, arguments.device))
        for view in outputs:
            copy(view.address, copies[view].address, view.span)


@contextmanager
def copied_to_device(
    arguments: Arguments, device: int, stream: int, written: set[int]
) -> Iterator[dict[View, View]]:
    def allocate(size: int) -> tuple[int, object]:
        address = driver.get("cuMemAlloc_v2", size)
        cleanup.callback(driver.call, "cuMemFree_v2", address)
        return address, None

    outputs, copy = written_views(arguments, written), copier(stream)
    with ExitStack() as cleanup:
        copies = mirror(arguments.views, device, allocate, copy)
        yield copies
        driver.call("cuStreamSynchronize", stream)
        results = mirror([copies[view] for view in outputs], HOST, allocate_on_host, copy)
        for view in outputs:
            view.on_host()[...] = results[copies[view]].on_host()
