"""The decorator, and `kernel[grid]`."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any, overload

import cuda.tile as ct

from . import backends
from .arrays import Stream, parse_stream
from .backends.cuda.shortcuts import MISSES, Shortcuts
from .compiler import frontend
from .core import modes
from .core.arguments import Arguments
from .core.backend import Grid, Launch
from .core.keys import CacheKey, Options
from .core.parameters import Parameters
from .core.specialization import Family
from .errors import ArgumentError

LARGEST_GRID = 2**24 - 1
LARGEST_GRID_SIDE = 65535
"""A GPU's limit along y and z."""
_MOST_LAUNCHERS = 4096
_INT = frozenset([int])


@overload
def tile_kernel(function: Callable[..., Any], /, **options: Any) -> "TileKernel": ...
@overload
def tile_kernel(**options: Any) -> Callable[[Callable[..., Any]], "TileKernel"]: ...
def tile_kernel(
    function: Any = None, /, *, do_not_specialize: Collection[str] = (), **options: Any
) -> Any:
    """Makes a cuTile function, or an existing `ct.kernel`, launchable on both backends.

    `options` are those of `ct.kernel`. The parameters named in `do_not_specialize` give the
    compiler no divisibility hints, so that their values never cause a compile.
    """
    if function is None:
        return functools.partial(tile_kernel, do_not_specialize=do_not_specialize, **options)
    if isinstance(function, ct.kernel):
        function, own_options = frontend.unwrap(function)
        options = own_options | options
    if not inspect.isfunction(function):
        raise ArgumentError(
            f"tile_kernel takes a Python function or a ct.kernel, not {type(function).__name__}."
            " Give options by keyword."
        )
    if isinstance(do_not_specialize, str):
        do_not_specialize = (do_not_specialize,)
    family = Family(function, Parameters(function, do_not_specialize))
    return TileKernel(family, frontend.freeze_options(function, options))


class TileKernel:
    """What `tile_kernel` returns. Launch it as `kernel[grid]` or `kernel[grid, stream]`."""

    def __init__(self, family: Family, options: Options) -> None:
        functools.update_wrapper(self, family.function)
        self._family, self._options = family, options
        self._shortcuts = [Shortcuts(family.parameters), Shortcuts(family.parameters)]
        """For ordinary launches, and for those that start early."""
        self._launchers: dict[Any, Launcher] = {}
        self._variants: dict[Options, TileKernel] = {}

    @property
    def specializations(self) -> list[CacheKey]:
        """The keys compiled so far, in order."""
        return list(self._family.ready)

    def replace_hints(self, **options: Any) -> "TileKernel":
        """This kernel with other compile options. The two share their specializations."""
        merged = frontend.thaw_options(self._options) | options
        frozen = frontend.freeze_options(self._family.function, merged)
        return self._variants.get(frozen) or self._variants.setdefault(
            frozen, TileKernel(self._family, frozen)
        )

    def __getitem__(self, config: Any) -> "Launcher":
        plain = type(config) is int or (
            type(config) is tuple and _INT.issuperset(map(type, config))
        )
        if plain and (launcher := self._launchers.get(config)):
            return launcher
        # `kernel[4, 2]` is a grid, so a raw stream handle needs a tuple before it.
        if type(config) is tuple and len(config) == 2:
            grid, stream = config
            if isinstance(grid, tuple | list) or not hasattr(stream, "__index__"):
                return Launcher(self, self[grid]._grid, parse_stream(stream))
        if modes.current.get().dry:
            return Launcher(self, (0, 0, 0), None)
        launcher = Launcher(self, _grid(config), None)
        if plain:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[config] = launcher
        return launcher

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._family.parameters.kernel
        raise ArgumentError(f"Kernel {name} needs a grid. Launch it as {name}[grid](...).")

    def __repr__(self) -> str:
        function = self._family.function
        return f"<tile_kernel {function.__module__}.{function.__qualname__}>"


def _grid(grid: Any) -> Grid:
    try:
        sizes = [*map(operator.index, grid if isinstance(grid, tuple | list) else (grid,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or max(sizes) > LARGEST_GRID:
        raise ArgumentError(
            f"`grid` is {grid!r}. Pass an int, or a tuple of one to three ints, each from 0 to"
            f" 2^24 - 1. A raw stream handle needs a tuple grid: kernel[(n,), handle]."
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class Launcher:
    """A kernel with its grid, its stream and its launch options."""

    __slots__ = ("_arity", "_grid", "_kernel", "_shortcuts", "_starts_early", "_stream")

    def __init__(
        self, kernel: TileKernel, grid: Grid, stream: Stream | None, starts_early: bool = False
    ) -> None:
        self._kernel, self._grid, self._stream = kernel, grid, stream
        self._starts_early, self._arity = starts_early, kernel._family.parameters.arity
        self._shortcuts = None if 0 in grid else kernel._shortcuts[starts_early]

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if kwargs or len(args) != self._arity:
            args = self._kernel._family.parameters.bind(self._grid, args, kwargs)
        if shortcuts := self._shortcuts:
            try:
                if shortcuts.launch(self._grid, self._stream, args):
                    return
            except MISSES:
                pass
        if not modes.current.get().dry:
            self._launch(self._describe(args), args)

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> "Launcher":
        """This launch, allowed to start before the kernel ahead of it on its stream has ended."""
        return Launcher(self._kernel, self._grid, self._stream, bool(programmatic_dependent_launch))

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        return self._arguments(args, kwargs).key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        arguments = self._arguments(args, kwargs)
        for backend in backends.resolve_for_warmup(arguments.device, self._stream):
            backend.warm(self._kernel._family.get(arguments.key))
        return arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        arguments = self._arguments(args, kwargs)
        launch, general = self._request(arguments), functools.partial(self._launch, arguments)
        if 0 in self._grid:
            return general
        return backends.resolve(arguments.device, self._stream).bind(launch) or general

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
        if 0 not in self._grid:
            code = backends.resolve(arguments.device, self._stream).launch(launch)
            if args and self._shortcuts:
                self._shortcuts.learn(args, launch, code)
