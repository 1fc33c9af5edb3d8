"""The decorator, and `kernel[grid]`."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, overload

import cuda.tile as ct

from . import backends
from .arrays import Stream, Watch, parse_stream, write_marks
from .arrays.torch_tensors import TRACER, is_tracing, untraced
from .backends.cuda.shortcuts import MISSES, Shortcuts
from .compiler import frontend
from .core import convention, modes
from .core.arguments import Arguments
from .core.backend import LARGEST_GRID, LARGEST_GRID_SIDE, Backend, Grid, Launch
from .core.keys import CacheKey, Options
from .core.parameters import Parameters
from .core.specialization import Family
from .errors import ArgumentError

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
        return self._with_options(frontend.freeze_options(self._family.function, merged))

    def _with_options(self, frozen: Options) -> "TileKernel":
        return self._variants.get(frozen) or self._variants.setdefault(
            frozen, TileKernel(self._family, frozen)
        )

    def __getitem__(self, config: Any) -> "Launcher":
        if TRACER in sys.modules and is_tracing():
            return untraced(self.__getitem__)(config)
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

    def __reduce__(self) -> Any:
        """By reference, as a function is."""
        function = self._family.function
        found: Any = sys.modules.get(function.__module__)
        for part in function.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is self:
            return function.__qualname__
        if isinstance(found, TileKernel) and found._family is self._family:
            return TileKernel._with_options, (found, self._options)
        varying = self._family.parameters.do_not_specialize
        if isinstance(found, ct.kernel | TileKernel):  # the name is another wrapper's
            return _made_again, (
                (function.__module__, function.__qualname__),
                varying,
                self._options,
            )
        return _made_again, (function, varying, self._options)

    def __deepcopy__(self, memo: Any) -> "TileKernel":
        return self

    def __repr__(self) -> str:
        function = self._family.function
        return f"<tile_kernel {function.__module__}.{function.__qualname__}>"


def _made_again(source: Any, do_not_specialize: Collection[str], options: Options) -> TileKernel:
    found = source
    if isinstance(source, tuple):
        found = operator.attrgetter(source[1])(import_module(source[0]))
    found = found._family.function if isinstance(found, TileKernel) else found
    return tile_kernel(found, do_not_specialize=do_not_specialize)._with_options(options)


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

    __slots__ = ("_arity", "_binder", "_grid", "_kernel", "_shortcuts", "_starts_early", "_stream")

    def __init__(
        self, kernel: TileKernel, grid: Grid, stream: Stream | None, starts_early: bool = False
    ) -> None:
        self._kernel, self._grid, self._stream = kernel, grid, stream
        self._starts_early, self._arity = starts_early, kernel._family.parameters.arity
        self._binder = kernel._family.parameters.binder
        is_ordinary = 0 not in grid and max(grid[1:]) <= LARGEST_GRID_SIDE
        self._shortcuts = kernel._shortcuts[starts_early] if is_ordinary else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if TRACER in sys.modules and is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        if kwargs or len(args) != self._arity:
            try:
                args = self._binder(*args, **kwargs)
            except TypeError:
                args = self._kernel._family.parameters.bind(self._grid, args, kwargs)
        if shortcuts := self._shortcuts:
            try:
                if shortcuts.launch(self._grid, self._stream, args):
                    return None
            except MISSES:
                pass
        if not modes.current.get().dry:
            self._launch(self._describe(args), args)
        return None

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> "Launcher":
        """This launch, allowed to start before the kernel ahead of it on its stream has ended."""
        return Launcher(self._kernel, self._grid, self._stream, bool(programmatic_dependent_launch))

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        return self._arguments(args, kwargs).key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        arguments = self._arguments(args, kwargs)
        for backend in backends.resolve_for_warmup(arguments.device, self._stream):
            backend.check_grid(self._grid)
            backend.warm(self._kernel._family.get(arguments.key))
        return arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        arguments = self._arguments(args, kwargs)
        launch, watch = self._request(arguments), Watch(arguments.views)
        for view in arguments.views:
            if view.is_copy:
                raise view.stale_copy("`bind`")

        def general() -> None:
            watch.check()
            self._launch(arguments)

        return general if 0 in self._grid else self._backend(arguments).bind(launch) or general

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
        code = self._backend(arguments).launch(launch)
        for mark, written in write_marks(convention.outputs(arguments, code.written)):
            mark(written)
        if args and self._shortcuts:
            self._shortcuts.learn(args, launch, code)

    def _backend(self, arguments: Arguments) -> Backend:
        backend = backends.resolve(arguments.device, self._stream)
        backend.check_grid(self._grid)
        return backend
