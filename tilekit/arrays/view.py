"""One description for every kind of array, and what its library must be able to answer."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from . import dtypes

HOST = -1
NOWHERE = -2
"""The device of an ArraySpec."""


@dataclass(slots=True, eq=False)
class View:
    """Strides count elements."""

    name: str
    library: "Library"
    array: Any
    owner: Any
    """What keeps the memory alive."""
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int
    writable: bool = True
    stream: int | None = None
    """The stream that the array itself says has work pending on it."""
    is_copy: bool = False
    """The library exported a copy, which later changes of the array do not reach."""
    is_on_host_too: bool = False

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZES[self.dtype]

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return (last + 1) * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous(self.shape), strict=True)
        return all(extent == 1 or stride == due for extent, stride, due in axes)

    def stale_copy(self, holder: str) -> ArgumentError:
        return ArgumentError(
            f"Argument `{self.name}` is exported as a copy. {holder} would keep today's values."
            " Pass an array that shares its memory."
        )

    def on_host(self) -> np.ndarray:
        """A NumPy array over the same host memory."""
        if type(self.owner) is np.ndarray and self.owner.shape == self.shape:
            return self.owner
        dtype = dtypes.numpy_dtype(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"<u{dtype.itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * dtype.itemsize for stride in self.strides),
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(dtype)


class Stream(NamedTuple):
    handle: int
    device: int | None = None
    owner: Any = None
    """Some libraries destroy a stream with its last reference."""


class Probes(NamedTuple):
    """Source text, about an array written `{0}`, by which the warm path knows it again."""

    address: str
    traits: tuple[str, ...]
    """Everything else that its View depends on."""
    lowest_address: int
    """An address below this is suspect, and leaves the check to `describe`."""


class Library:
    """The adapter for one array library. The defaults suit a library with no streams."""

    probes: Probes | None = None
    read_only = "is read-only"
    """How an error says that an array cannot be written."""
    has_hooks = False
    """Whether `before_use` or `after_use` does anything."""

    def owns(self, array: Any) -> bool:
        raise NotImplementedError

    def describe(self, name: str, array: Any) -> View:
        raise NotImplementedError

    def current_stream(self) -> Callable[[int], int] | None:
        """The function from a device to its current stream, in whose order memory is freed."""
        return None

    def stream_handle(self, stream: Any) -> int | None:
        """The handle of a stream of this library that does not show it as an attribute."""
        return None

    def manages_capture(self, stream: Stream | None) -> bool:
        """Whether memory allocated while the stream is captured stays reserved for the graph."""
        return False

    def before_use(self, view: View, stream: int) -> None:
        """Makes the stream wait for pending work that no stream of the view accounts for."""

    def after_use(self, view: View, stream: int) -> None:
        """Work that uses the array has been put on the stream."""

    def base_address(self, view: View) -> Callable[[], int] | None:
        """Says where the owner's memory is now, if it can be moved or freed while it is held."""
        return None

    def mark_written(self) -> Callable[[Sequence[Any]], None] | None:
        """The function that tells the library that a kernel writes these arrays."""
        return None

    def allocate(
        self, model: View, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        """A contiguous array on the model's device, for use on `stream` or the current one."""
        raise NotImplementedError

    def reshape(self, view: View, shape: tuple[int, ...]) -> Any:
        """A contiguous array under another shape, as a kernel argument."""
        return replace(view, shape=shape, strides=contiguous(shape))


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= max(extent, 1)
    return tuple(reversed(strides))


def place_name(device: int) -> str:
    return "the host" if device == HOST else f"cuda:{device}"


def needs_copy(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"Argument `{name}` {cause}, which cuTile does not support. Pass a contiguous copy, such"
        f" as np.ascontiguousarray({name}) or {name}.copy()."
    )


def element_strides(name: str, byte_strides: Sequence[int], dtype: str) -> tuple[int, ...]:
    itemsize = dtypes.ITEMSIZES[dtype]
    strides = tuple([stride // itemsize for stride in byte_strides])
    if sum(strides) * itemsize != sum(byte_strides):
        raise needs_copy(name, f"has byte strides {byte_strides} that split its elements")
    return strides


def overlapping(views: Sequence[View]) -> list[list[View]]:
    """The views that have storage, in groups whose address ranges chain together."""
    groups: list[list[View]] = []
    end = 0
    for view in sorted(views, key=operator.attrgetter("address")):
        if view.device == NOWHERE or not (span := view.span):
            continue
        if groups and view.address < end:
            groups[-1].append(view)
        else:
            groups.append([view])
        end = max(end, view.address + span)
    return groups
