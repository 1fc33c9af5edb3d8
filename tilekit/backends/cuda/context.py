"""CutileContext: a borrowed device and stream, with guards that order and keep arrays."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ... import arrays, driver
from ...compiler import tileiras
from ...errors import ArgumentError, CompilerError
from . import streams

bundled: set[str] = set()
"""Architectures that a loaded bundle serves, for which no compiler is needed."""


def check_compiler(architecture: str) -> tileiras.Compiler:
    compiler = tileiras.find()
    if not compiler.architectures:
        raise CompilerError(
            f"tileiras at {compiler.path} lists no architectures in its --help, so it cannot serve"
            f" {architecture}. Reinstall it, or set CUTILE_TILEIRAS_PATH to a working one."
        )
    compiler.require(architecture)
    return compiler


class CutileContext:
    """A device and a stream that belong to the caller. Launch with `kernel[grid, context]`."""

    def __init__(self, device: Any = None, stream: Any = None) -> None:
        parsed = arrays.parse_stream(stream) or arrays.Stream(0)
        self.device_index = _device_number(device, parsed)
        self.architecture = driver.device(self.device_index).architecture
        self.cuda_stream = streams.choose(parsed, (), self.device_index)
        self._stream = stream  # some libraries destroy a stream with its last reference
        if self.architecture not in bundled:
            check_compiler(self.architecture)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def read(self, *arrays: Any, stream: Any = None) -> AbstractContextManager[None]:
        """Guards launches that read the arrays, whose other work is on `stream`.

        The launches wait for the arrays' earlier work, later work waits for the launches, and the
        memory stays alive until they end. `stream` defaults to each array's own.
        """
        return self._guard(arrays, stream, writes=False)

    def write(self, *arrays: Any, stream: Any = None) -> AbstractContextManager[None]:
        """As `read`, for arrays that the launches write."""
        return self._guard(arrays, stream, writes=True)

    def synchronize(self) -> None:
        """Waits for the stream, and lets go of the arrays that guards have kept alive."""
        with driver.on_device(self.device_index):
            driver.call("cuStreamSynchronize", self.cuda_stream)
        driver.release_finished()

    @contextmanager
    def _guard(self, guarded: tuple[Any, ...], stream: Any, writes: bool) -> Iterator[None]:
        views = [arrays.require(f"arrays[{i}]", array) for i, array in enumerate(guarded)]
        for view in views:
            if view.device != self.device_index:
                raise ArgumentError(
                    f"Argument `{view.name}` is not on this context's device,"
                    f" cuda:{self.device_index}. Move it there."
                )
            if writes and not view.writable:
                raise ArgumentError(f"Argument `{view.name}` is read-only. Guard it with `read`.")
        named = arrays.parse_stream(stream)
        others = {named.handle} if named else set(map(streams.home, views))
        with driver.on_device(self.device_index):
            streams.acquire(views, self.cuda_stream, others)
        try:
            yield
        finally:
            with driver.on_device(self.device_index):
                streams.release(views, self.cuda_stream, others)
            driver.keep_alive(self.device_index, self.cuda_stream, views)


def _device_number(device: Any, stream: arrays.Stream) -> int:
    """From an int, "cuda:1", or a device of torch, CuPy or Numba."""
    name = str(getattr(device, "id", device))
    if device is None or name == "cuda":
        return driver.current_device() if stream.device is None else stream.device
    if not (number := name.removeprefix("cuda:")).isdecimal():
        raise ArgumentError(f"`device` is {device!r}. Pass a CUDA device, or its number.")
    return int(number)
