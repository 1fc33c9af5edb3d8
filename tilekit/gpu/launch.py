"""Compiles for, loads on and launches on the GPU."""

from collections.abc import Callable, Sequence
from functools import partial

from .. import frontend, modes
from ..arguments import Arguments, ArrayList, Scalar
from ..arrays import HOST, View
from ..errors import ArgumentError, RecompileError
from ..specialization import Family, Specialization, totals
from . import driver, staging, streams, tables
from .packing import Packed

Grid = tuple[int, int, int]


def _load(specialization: Specialization, device: int) -> int:
    if device not in specialization.loaded:
        cubin = specialization.build(("cuda", driver.device(device).architecture))
        with driver.on_device(device):
            kernel = driver.load_kernel(cubin, frontend.symbol(specialization.key))
        specialization.loaded.setdefault(device, kernel)
    return specialization.loaded[device]


def warm(specialization: Specialization, device: int, architecture: str | None) -> None:
    """With an architecture named, no GPU is needed."""
    if architecture:
        specialization.build(("cuda", architecture))
        if not driver.has_device():
            return
    device = device if device >= 0 else driver.current_device()
    if architecture in (None, driver.device(device).architecture):
        _load(specialization, device)


def _device(stream: streams.Stream | None, arguments: Arguments) -> int:
    if arguments.device >= 0:
        return arguments.device
    return driver.current_device() if stream is None or stream.device is None else stream.device


def _prepare(family: Family, arguments: Arguments, device: int, stream: int) -> Specialization:
    architecture, asked = driver.device(device).architecture, modes.current.get().target
    if asked not in (None, architecture):
        raise ArgumentError(
            f"`target` is {asked} and cuda:{device} is {architecture}. Launch without a target, or"
            " only warm up under it."
        )

    def refuse_under_capture() -> None:
        if driver.is_capturing(stream):
            raise RecompileError(
                f"Kernel {arguments.key.kernel} would compile while its stream is being captured"
                f" into a CUDA graph. Call warmup before the capture, for {arguments.key}"
            )

    specialization = family.for_launch(arguments.key, ("cuda", architecture), refuse_under_capture)
    if not all(view.writable for view in arguments.views):
        staging.written_views(arguments, specialization.written())
    _load(specialization, device)
    return specialization


def launch(
    family: Family, grid: Grid, stream: streams.Stream | None, arguments: Arguments
) -> Specialization:
    device = _device(stream, arguments)
    handle = streams.choose(stream, arguments.views, device)

    def submit(values: Sequence[View | ArrayList | Scalar]) -> None:
        with tables.uploader(device, handle) as upload:
            Packed(specialization, device, values, upload).aim(grid, handle).launch()

    with driver.on_device(device):
        specialization = _prepare(family, arguments, device, handle)
        if arguments.device == HOST:
            written = specialization.written()
            with staging.copied_to_device(arguments, device, handle, written) as copies:
                submit(arguments.moved(copies, device).values)
            return specialization
        others = streams.pending(arguments.views, stream)
        for other in others:
            streams.order(other, handle)
        submit(arguments.values)
        for other in others:
            streams.order(handle, other)
    return specialization


def bind(
    family: Family, grid: Grid, stream: streams.Stream | None, arguments: Arguments
) -> Callable[[], None] | None:
    """None where each launch has more to do than to submit: lists, and arrays on other streams."""
    device, views = arguments.device, arguments.views
    handle = streams.choose(stream, views, device)
    with driver.on_device(device):
        specialization = _prepare(family, arguments, device, handle)
    if any(isinstance(value, ArrayList) for value in arguments.values):
        return None
    if any(view.stream and view.stream != (handle or 1) for view in views):
        return None
    follows = None if stream else next(filter(None, map(streams.current_of, views)), None)
    current = partial(follows, device) if follows else handle.__int__
    by_stream: dict[int, Callable[[], None]] = {}

    def bound() -> None:
        try:
            submit = by_stream[current()]
        except KeyError:
            packed = Packed(specialization, device, arguments.values).aim(grid, current())
            submit = by_stream[current()] = packed.launch
        totals.hits += 1
        submit()

    return bound
