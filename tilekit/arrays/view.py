"""One description for every kind of array, and what its library must be able to answer."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .. import symbolic
from ..errors import ArgumentError
from . import dtypes

ALIGNMENT = 16
"""Addresses and strides are tested for this many bytes; lengths and scalars for this many."""
HOST = -1
NOWHERE = -2
"""The device of an ArraySpec."""
_MOST_COMPARED_IN_PAIRS = 8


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
    is_own: bool = False
    """tilekit allocated it, so it is aligned and overlaps no other array."""
    is_fake: bool = False
    """It is a tensor with no data. Its address is made up, and shows what it overlaps."""

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZES[self.dtype]

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        axes = zip(self.shape, self.strides, strict=True)
        return (sum([(extent - 1) * stride for extent, stride in axes]) + 1) * self.itemsize

    @property
    def is_aligned(self) -> bool:
        return self.is_own or not self.address % ALIGNMENT

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous(self.shape), strict=True)
        return all(stride == due or extent == 1 for extent, stride, due in axes)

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


class Library:
    """The adapter for one array library. The defaults suit a library with no streams.

    The warm path is a trace of `owns` and `describe`, so all that they read costs every launch.
    """

    read_only = "is read-only"
    """How an error says that an array cannot be written."""
    has_hooks = False
    """Whether `before_use` or `after_use` does anything."""

    def owns(self, array: Any) -> bool:
        raise NotImplementedError

    def describe(self, name: str, array: Any) -> View:
        raise NotImplementedError

    def outline(self, name: str, array: Any) -> View:
        """As much of `describe` as decides a choice of configuration, for less."""
        return self.describe(name, array)

    def current_stream(self) -> Callable[[int], int] | None:
        """The function from a device to its current stream, in whose order memory is freed."""
        return None

    def stream_handle(self, stream: Any) -> int | None:
        """The handle of a stream of this library that does not show it as an attribute."""
        return None

    def manages_capture(self, stream: Stream | None) -> bool:
        """Whether memory allocated while the stream is captured stays reserved for the graph."""
        return False

    def before_use(self, views: Sequence[View], stream: int) -> None:
        """Makes the stream wait for pending work that no stream of the views accounts for."""

    def after_use(self, views: Sequence[View], stream: int) -> None:
        """Work that uses the arrays has been put on the stream."""

    def base_address(self, view: View) -> Callable[[], int] | None:
        """Says where the owner's memory is now, if it can be moved or freed while it is held."""
        return None

    def mark_written(self) -> Callable[[Sequence[Any]], None] | None:
        """The function that tells the library that a kernel writes these arrays."""
        return None

    def allocate(
        self, like: Any, device: int, shape: tuple[int, ...], dtype: str, stream: Stream | None
    ) -> Any:
        """A contiguous array on the device of `like`, for use on `stream` or the current one."""
        raise NotImplementedError

    def record_allocation(self, *args: Any) -> tuple[Any, Any]:
        """Adds `allocate` to a trace. Returns the array and its address."""
        array = symbolic.run(self.allocate, *args, example=True)
        return array, symbolic.run(self.address_of, array, example=0)

    def address_of(self, array: Any) -> int:
        """That of an array that `allocate` gave."""
        return self.describe("", array).address


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] if shape else []
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * (extent or 1))
    return tuple(reversed(strides))


def any_bits(numbers: Iterable[int]) -> int:
    """Their bitwise or. One test of it says if all are aligned, small, or not negative."""
    return functools.reduce(operator.or_, numbers, 0)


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
    if any_bits(byte_strides) % itemsize:
        raise needs_copy(name, f"has byte strides {byte_strides} that split its elements")
    return strides


def overlapping(views: Sequence[View]) -> list[list[View]]:
    """The views that have storage, by address, in groups whose ranges chain together."""
    stored = [view for view in views if view.device != NOWHERE and view.span]
    chains = _chains([view.address for view in stored], [view.span for view in stored])
    return [[stored[index] for index in chain] for chain in chains]


def aliases(views: Sequence[View]) -> list[list[View]]:
    """Those groups of `overlapping` that have several views, in no order.

    A trace of this does not depend on the order of the addresses.
    """
    placed = (view for view in views if view.device != NOWHERE or view.is_fake)
    stored = [view for view in placed if not view.is_own and view.span]
    starts, spans = [view.address for view in stored], [view.span for view in stored]
    if len(stored) > _MOST_COMPARED_IN_PAIRS:
        return [[stored[i] for i in chain] for chain in symbolic.concrete(_links(starts, spans))]
    groups = {view: [view] for view in stored}
    for (a, a_start, a_span), (b, b_start, b_span) in combinations(
        zip(stored, starts, spans, strict=True), 2
    ):
        if symbolic.is_between(-b_span, b_start - a_start, a_span):
            groups |= dict.fromkeys(joined := [*{*groups[a], *groups[b]}], joined)
    return [group for view, group in groups.items() if len(group) > 1 and view is group[0]]


def _chains(starts: list[int], spans: list[int]) -> list[list[int]]:
    chains: list[list[int]] = []
    end = 0
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        if not chains or starts[index] >= end:
            chains.append([])
        chains[-1].append(index)
        end = max(end, starts[index] + spans[index])
    return chains


@symbolic.opaque
def _links(starts: list[int], spans: list[int]) -> list[list[int]]:
    return sorted(sorted(chain) for chain in _chains(starts, spans) if len(chain) > 1)
