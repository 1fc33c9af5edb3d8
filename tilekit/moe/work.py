"""The launches of one MoE call, which can be run, or warmed without allocating anything."""

import contextlib
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from .. import transfer
from ..arguments import common_device
from ..arrays import NOWHERE, ArraySpec, View, is_tensor
from ..errors import ArgumentError
from ..gpu import streams
from ..gpu.context import keep_alive
from ..kernel import Launcher, TileKernel, warm
from ..keys import CacheKey
from ..serving import Job
from ..specialization import Family


class Work:
    """New arrays are of the kind of `views[0]`."""

    def __init__(self, views: Sequence[View], stream: Any, warming: bool) -> None:
        self.model, self.stream, self.warming = views[0], streams.parse(stream), warming
        self.device = common_device(views)
        self.keys: list[tuple[Family, CacheKey]] = []
        for view in views:
            if view.device == NOWHERE and not warming:
                raise ArgumentError(
                    f"Argument `{view.name}` is an ArraySpec, which has no storage. Pass a real"
                    " array, or call the warm-up function."
                )

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self.warming:
            return ArraySpec(shape, dtype)
        with self._allocating():
            return transfer.empty_like(self.model, shape, dtype)

    def launch(self, kernel: TileKernel, grid: tuple[int, ...], *args: Any) -> None:
        launcher = Launcher(kernel, (*grid, 1, 1)[:3], self.stream)  # type: ignore[arg-type]
        if self.warming:
            self.keys.append((kernel._family, launcher.key(*args)))
        else:
            launcher(*args)
            if self.device >= 0 and not streams.current_of(self.model):
                # Only torch and CuPy free a workspace in stream order.
                keep_alive(
                    self.device, streams.choose(self.stream, [self.model], self.device), args
                )

    def warm_jobs(self) -> list[Job]:
        def job(family: Family, key: CacheKey) -> Job:
            def run() -> CacheKey:
                warm(family, key, self.device)
                return key

            return key.kernel, run

        return [job(*pair) for pair in dict.fromkeys(self.keys)]

    def _allocating(self) -> contextlib.AbstractContextManager[Any]:
        """A caching allocator reuses memory in the order of the stream that it was taken on."""
        if self.stream is None or not (current := streams.current_of(self.model)):
            return contextlib.nullcontext()
        handle, device = self.stream.handle, self.device
        if device < 0 or handle == current(device):
            return contextlib.nullcontext()
        if is_tensor(self.model.owner):
            cuda = sys.modules["torch"].cuda
            return cuda.stream(
                cuda.ExternalStream(handle, device) if handle > 1 else cuda.default_stream(device)
            )
        cuda = sys.modules["cupy"].cuda
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14
            return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
        return cuda.ExternalStream(handle, device)


def is_traced(array: Any) -> bool:
    """Whether torch.compile is tracing the call, which must then go through a custom op."""
    return is_tensor(array) and sys.modules["torch"].compiler.is_compiling()
