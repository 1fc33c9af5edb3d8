"""The decorator, and `kernel[grid]`."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Collection
from typing import Any, overload

import cuda.tile as ct

from . import frontend, modes
from .arguments import Arguments
from .arrays import HOST, NOWHERE
from .errors import ArgumentError
from .gpu import driver, streams
from .gpu import launch as gpu
from .gpu.shortcuts import MISSES, Shortcuts
from .keys import CacheKey, Options
from .parameters import Parameters
from .specialization import Family

LARGEST_GRID = 2**24 - 1
_MOST_LAUNCHERS = 4096
_UNWATCHED = (
    "The sanitizer and tracer do not see launches on the GPU. To check GPU data, launch under"
    ' tilekit.backend("reference").'
)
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
        self._shortcuts = Shortcuts(family.parameters)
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
        return self._variants.setdefault(frozen, TileKernel(self._family, frozen))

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
                return Launcher(self, self[grid]._grid, streams.parse(stream))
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


def _grid(grid: Any) -> tuple[int, int, int]:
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
    """A kernel with its grid and stream."""

    __slots__ = ("_grid", "_kernel", "_stream")

    def __init__(
        self, kernel: TileKernel, grid: tuple[int, int, int], stream: streams.Stream | None
    ) -> None:
        self._kernel, self._grid, self._stream = kernel, grid, stream

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        kernel, grid = self._kernel, self._grid
        if shortcut := kernel._shortcuts.launch:
            try:
                if shortcut(grid, self._stream, *args, **kwargs):
                    return
            except MISSES:
                pass
        if not modes.current.get().dry:
            parameters = kernel._family.parameters
            args = parameters.bind(grid, args, kwargs)
            self._launch(Arguments(parameters, kernel._options, grid, args), args)

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        return self._arguments(args, kwargs).key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        arguments = self._arguments(args, kwargs)
        warm(self._kernel._family, arguments.key, self._device(arguments))
        return arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        arguments, family = self._arguments(args, kwargs), self._kernel._family
        arguments.require_storage()
        general = functools.partial(self._launch, arguments)
        if 0 in self._grid:
            return general
        if arguments.device >= 0 and modes.forced_backend() != "reference":
            return gpu.bind(family, self._grid, self._stream, arguments) or general
        if self._backend(arguments) == "reference":
            family.for_launch(arguments.key, ("reference", modes.current.get().target))
        return general

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        parameters = self._kernel._family.parameters
        bound = parameters.bind(self._grid, args, kwargs)
        return Arguments(parameters, self._kernel._options, self._grid, bound)

    def _device(self, arguments: Arguments) -> int:
        if arguments.device == NOWHERE and self._stream and self._stream.device is not None:
            return self._stream.device
        return arguments.device

    def _backend(self, arguments: Arguments) -> str:
        on_gpu = arguments.device >= 0 or (arguments.device == NOWHERE and self._stream)
        return modes.forced_backend() or ("cuda" if on_gpu else "reference")

    def _launch(self, arguments: Arguments, args: tuple[Any, ...] | None = None) -> None:
        arguments.require_storage()
        kernel = self._kernel
        if 0 in self._grid:
            return
        if self._backend(arguments) == "reference":
            from . import cpu  # the interpreter is no part of a GPU server's start-up

            cpu.launch(kernel._family, self._grid, self._stream, arguments)
            return
        mode = modes.current.get()
        if (mode.sanitizer or mode.observers) and not modes.forced_backend():
            warnings.warn(_UNWATCHED, RuntimeWarning, stacklevel=3)
        specialization = gpu.launch(kernel._family, self._grid, self._stream, arguments)
        if args and arguments.device >= 0:
            kernel._shortcuts.learn(args, arguments, specialization)


def warm(family: Family, key: CacheKey, device: int = NOWHERE) -> None:
    """Builds a key for the backend that would run it. Without arrays, that may be either."""
    specialization, architecture = family.get(key), modes.current.get().target
    backend = modes.forced_backend() or {HOST: "reference", NOWHERE: None}.get(device, "cuda")
    if backend != "cuda":
        specialization.build(("reference", architecture))
    if backend == "cuda" or (backend is None and driver.has_device()):
        gpu.warm(specialization, device, architecture)
