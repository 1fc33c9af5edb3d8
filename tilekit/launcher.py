"""What `kernel[grid]` gives: the calls that launch, warm, bind and inspect."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from . import backends, launching
from .arrays import Stream, Watch, is_tracing, untraced
from .core import modes
from .core.backend import LARGEST_GRID, Grid, Launch
from .core.keys import CacheKey
from .errors import ArgumentError
from .launching import Kernel

if TYPE_CHECKING:
    from .inspection import Report

Resolved = tuple[Kernel, Grid, tuple[Any, ...]]
"""A kernel, its grid, and a value for each of its parameters."""


def parse_grid(grid: Any) -> Grid:
    if modes.current.get().dry:  # its sizes may be symbolic
        return 0, 0, 0
    try:
        sizes = [*map(operator.index, grid if isinstance(grid, tuple | list) else (grid,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or max(sizes) > LARGEST_GRID:
        raise ArgumentError(
            f"`grid` is {grid!r}. Pass an int, a tuple of one to three ints from 0 to 2^24 - 1, or"
            " a function that returns one. A raw stream handle goes as kernel[(n,), handle]."
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class Launcher:
    """A kernel with its grid, which may be a function, its stream and its launch options."""

    __slots__ = ("_grid", "_kernel", "_starts_early", "_stream")

    def __init__(
        self, kernel: Any, grid: Any, stream: Stream | None, starts_early: bool = False
    ) -> None:
        self._kernel, self._grid, self._stream = kernel, grid, stream
        self._starts_early = starts_early

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        if skip := modes.current.get().dry:
            return skip(self._kernel.family, lambda *call: describe(self, *call), args, kwargs)
        kernel, grid, args = self._resolve(args, kwargs, to_run=True)
        return kernel.launch(grid, self._stream, args, self._starts_early)

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> Self:
        """This launch, allowed to start before the kernel ahead of it on its stream has ended."""
        starts_early = bool(programmatic_dependent_launch)
        return type(self)(self._kernel, self._grid, self._stream, starts_early)

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """The key of the specialization that these arguments get. It compiles nothing."""
        return describe(self, args, kwargs).arguments.key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        if modes.current.get().dry:
            return None  # type: ignore[return-value]
        launch = describe(self, args, kwargs, to_run=True)
        for backend in backends.resolve_for_warmup(launch.arguments.device, self._stream):
            backend.check_grid(launch.grid)
            backend.warm(launch.specialization)
        return launch.arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        if modes.current.get().dry:
            return functools.partial(self, *args, **kwargs)
        launch = describe(self, args, kwargs, to_run=True)
        launch.arguments.require_storage()
        for view in launch.arguments.views:
            if view.is_copy:
                raise view.stale_copy("`bind`")
        general = functools.partial(_launch_again, launch, Watch(launch.arguments.views))
        packed = 0 not in launch.grid and launching.backend_of(launch).bind(launch)
        return packed if packed and not modes.hooks else general

    def inspect(self, /, *args: Any, **kwargs: Any) -> "Report":
        """Compiles for the target or the GPU, and says what will make the launch slow."""
        from .inspection import inspect

        return inspect(describe(self, args, kwargs))

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool) -> Resolved:
        parameters, grid = self._kernel.parameters, self._grid
        if callable(grid):
            grid = parse_grid(grid(parameters.by_name(args, kwargs)))
        return self._kernel, grid, parameters.bind(grid, args, kwargs)


def _launch_again(launch: Launch, watch: Watch) -> None:
    if is_tracing():
        return untraced(_launch_again)(launch, watch)
    watch.check()
    if not modes.current.get().dry:
        launching.run(launch)


def describe(
    launcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool = False
) -> Launch:
    """The launch that a call of any `kernel[grid]` asks for. Only one that is `to_run` may tune."""
    if not isinstance(launcher, Launcher):
        raise ArgumentError(f"`launcher` is {launcher!r}. Pass kernel[grid], with the grid.")
    kernel, grid, bound = launcher._resolve(args, kwargs, to_run)
    return kernel.describe(grid, launcher._stream, bound, launcher._starts_early)


def kernel_name(launcher: Launcher) -> str:
    return launcher._kernel.family.parameters.kernel
