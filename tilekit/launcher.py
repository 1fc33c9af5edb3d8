"""What `kernel[grid]` gives: the calls that launch, warm, bind and inspect."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self

from . import backends
from .arrays import Stream, Watch, is_tracing, untraced, write_marks, written_addresses
from .backends.cuda.shortcuts import MISSES, Shortcuts
from .core import convention, modes
from .core.arguments import Arguments
from .core.backend import LARGEST_GRID, LARGEST_GRID_SIDE, Backend, Grid, Launch
from .core.keys import CacheKey, Options
from .core.specialization import Family
from .errors import ArgumentError

if TYPE_CHECKING:
    from .inspection import Report

watchers: list[Callable[[Launch, tuple[Any, ...]], None]] = []
"""Each hears of a call, and of its value for each parameter, unless the warm path serves it."""


class Kernel(Protocol):
    _family: Family
    _options: Options
    _shortcuts: list[Shortcuts]


def parse_grid(grid: Any) -> Grid:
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


def _unbindable(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    raise TypeError


class Launcher:
    """A kernel with its grid, its stream and its launch options."""

    __slots__ = ("_arity", "_binder", "_grid", "_kernel", "_shortcuts", "_starts_early", "_stream")

    def __init__(
        self, kernel: Kernel, grid: Grid, stream: Stream | None, starts_early: bool = False
    ) -> None:
        self._kernel, self._grid, self._stream = kernel, grid, stream
        self._starts_early, parameters = starts_early, kernel._family.parameters
        self._arity = -1 if parameters.grids else parameters.binder.arity
        self._binder = _unbindable if parameters.grids else parameters.binder.unchecked
        is_ordinary = 0 not in grid and max(grid[1:]) <= LARGEST_GRID_SIDE
        self._shortcuts = kernel._shortcuts[starts_early] if is_ordinary else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        if kwargs or len(args) != self._arity:
            try:
                args = self._binder(*args, **kwargs)
            except TypeError:  # this explains the mistake, or adds a ConstantGrid
                args = self._kernel._family.parameters.bind(self._grid, args, kwargs)
        if shortcuts := self._shortcuts:
            try:
                if shortcuts.launch(self._grid, self._stream, args):
                    return None
            except MISSES:
                pass
        if skip := modes.current.get().dry:
            return skip(self._kernel._family, lambda bound, _: self._describe(bound), args, {})
        return self._launch(self._describe(args), args)

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> "Launcher":
        """This launch, allowed to start before the kernel ahead of it on its stream has ended."""
        return Launcher(self._kernel, self._grid, self._stream, bool(programmatic_dependent_launch))

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        return self._arguments(args, kwargs).key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        if modes.current.get().dry:
            return None  # type: ignore[return-value]
        arguments = self._arguments(args, kwargs)
        for backend in backends.resolve_for_warmup(arguments.device, self._stream):
            backend.check_grid(self._grid)
            backend.warm(self._kernel._family.get(arguments.key))
        return arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        if modes.current.get().dry:
            return functools.partial(self, *args, **kwargs)
        arguments = self._arguments(args, kwargs)
        launch, watch = self._request(arguments), Watch(arguments.views)
        for view in arguments.views:
            if view.is_copy:
                raise view.stale_copy("`bind`")
        general = functools.partial(self._launch_again, arguments, watch)
        return general if 0 in self._grid else self._backend(arguments).bind(launch) or general

    def inspect(self, /, *args: Any, **kwargs: Any) -> "Report":
        """Compiles for the target or the GPU, and says what will make the launch slow."""
        from .inspection import inspect

        return inspect(
            self._kernel._family, self._grid, self._arguments(args, kwargs), self._stream
        )

    def _on(self, stream: Stream | None) -> "Launcher":
        return Launcher(self._kernel, self._grid, stream, self._starts_early) if stream else self

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._describe(self._kernel._family.parameters.bind(self._grid, args, kwargs))

    def _describe(self, bound: tuple[Any, ...]) -> Arguments:
        return Arguments(self._kernel._family.parameters, self._kernel._options, self._grid, bound)

    def _request(self, arguments: Arguments) -> Launch:
        arguments.require_storage()
        return Launch(self._kernel._family, self._grid, self._stream, arguments, self._starts_early)

    def _launch(self, arguments: Arguments, args: tuple[Any, ...] | None = None) -> None:
        launch = self._request(arguments)
        if 0 in self._grid:
            return
        for watcher in watchers if args and not modes.current.get().is_unwatched else ():
            watcher(launch, args or ())
        code = self._backend(arguments).launch(launch)
        for mark, written in write_marks(outputs := convention.outputs(arguments, code.written)):
            mark(written)
        if (log := written_addresses.get()) is not None:  # also for another library's view
            log += [view.address for view in outputs]
        if args and self._shortcuts:
            self._shortcuts.learn(args, launch, code)

    def _launch_again(self, arguments: Arguments, watch: Watch) -> None:
        if is_tracing():
            return untraced(self._launch_again)(arguments, watch)
        watch.check()
        return None if modes.current.get().dry else self._launch(arguments)

    def _backend(self, arguments: Arguments) -> Backend:
        backend = backends.resolve(arguments.device, self._stream)
        backend.check_grid(self._grid)
        return backend


Resolved = tuple[Launcher, tuple[Any, ...], dict[str, Any]]


class LateLauncher(ABC):
    """A launcher whose grid, or whose kernel too, follows from the arguments."""

    def __init__(self, kernel: Any, grid: Any, stream: Stream | None) -> None:
        self._kernel, self._grid, self._stream, self._starts_early = kernel, grid, stream, False

    @abstractmethod
    def _resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool = False
    ) -> Resolved:
        """`to_run` says that the result will be launched, now or later."""

    def _plain(self, kernel: Any, values: dict[str, Any]) -> Launcher:
        launcher = kernel._launcher(self._grid(values) if callable(self._grid) else self._grid)
        if self._stream or self._starts_early:
            return Launcher(kernel, launcher._grid, self._stream, self._starts_early)
        return launcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            untraced(self.__call__)(*args, **kwargs)
        elif skip := modes.current.get().dry:
            skip(self._kernel._family, self._arguments, args, kwargs)
        else:
            launcher, args, kwargs = self._resolve(args, kwargs, to_run=True)
            launcher(*args, **kwargs)

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> Self:
        launcher = type(self)(self._kernel, self._grid, self._stream)
        launcher._starts_early = bool(programmatic_dependent_launch)
        return launcher

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        launcher, args, kwargs = self._resolve(args, kwargs)
        return launcher._arguments(args, kwargs)

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        return self._arguments(args, kwargs).key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        if modes.current.get().dry:
            return None  # type: ignore[return-value]
        launcher, args, kwargs = self._resolve(args, kwargs, to_run=True)
        return launcher.warmup(*args, **kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        if modes.current.get().dry:
            return functools.partial(self, *args, **kwargs)
        launcher, args, kwargs = self._resolve(args, kwargs, to_run=True)
        return launcher.bind(*args, **kwargs)

    def inspect(self, /, *args: Any, **kwargs: Any) -> "Report":
        launcher, args, kwargs = self._resolve(args, kwargs)
        return launcher.inspect(*args, **kwargs)


class CallableGridLauncher(LateLauncher):
    def _resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool = False
    ) -> Resolved:
        values = self._kernel._family.parameters.by_name(args, kwargs)
        return self._plain(self._kernel, values), args, kwargs


def resolved(
    launcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool = False
) -> Resolved:
    """Any `kernel[grid]` and its call, as a plain launcher and the call for that."""
    if isinstance(launcher, LateLauncher):
        return launcher._resolve(args, kwargs, to_run)
    if not isinstance(launcher, Launcher):
        raise ArgumentError(f"`launcher` is {launcher!r}. Pass kernel[grid], with the grid.")
    return launcher, args, kwargs
