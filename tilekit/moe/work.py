"""The launches of one MoE call, which can be run, or warmed without allocating anything."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import driver
from ..arrays import NOWHERE, ArraySpec, View, parse_stream
from ..backends.cuda import streams
from ..core.arguments import common_device
from ..core.keys import CacheKey
from ..core.specialization import Family
from ..errors import ArgumentError
from ..kernel import Launcher, TileKernel
from ..serving.warmup import Job, warm_all


class Work:
    """New arrays are of the kind of `views[0]`."""

    def __init__(self, views: Sequence[View], stream: Any, warming: bool) -> None:
        self.model, self.stream, self.warming = views[0], parse_stream(stream), warming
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
        return self.model.library.allocate(self.model, shape, dtype, self.stream)

    def launch(
        self, kernel: TileKernel, grid: tuple[int, ...], *args: Any, early: bool = True
    ) -> None:
        launcher = Launcher(kernel, (*grid, 1, 1)[:3], self.stream, early)  # type: ignore[arg-type]
        if self.warming:
            self.keys.append((kernel._family, launcher.key(*args)))
        else:
            launcher(*args)
            if self.device >= 0 and not self.model.library.current_stream():
                # Only torch and CuPy free a workspace in stream order.
                driver.keep_alive(
                    self.device, streams.choose(self.stream, [self.model], self.device), args
                )

    def warm_jobs(self) -> list[Job]:
        pairs = dict.fromkeys(self.keys)
        return [
            (key.kernel, partial(warm_all, [family], key, self.device)) for family, key in pairs
        ]
