"""The decorator, and the kernel that it returns."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, overload

import cuda.tile as ct

from .arrays import Stream, is_tracing, parse_stream, untraced
from .backends.cuda.shortcuts import Shortcuts
from .compiler import frontend
from .core import modes
from .core.identity import under_its_name
from .core.keys import CacheKey, Options
from .core.parameters import Parameters, names_in
from .core.specialization import Family
from .errors import ArgumentError
from .launcher import CallableGridLauncher, Launcher, parse_grid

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
    do_not_specialize = names_in("do_not_specialize", do_not_specialize)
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

    def __getitem__(self, config: Any) -> Any:
        if is_tracing():
            return untraced(self.__getitem__)(config)
        if type(config) is int or (type(config) is tuple and _INT.issuperset(map(type, config))):
            return self._launchers.get(config) or self._launcher(config)
        grid, stream = split_stream(config)
        if callable(grid):
            return CallableGridLauncher(self, grid, stream)
        return self._launcher(grid)._on(stream)

    def _launcher(self, grid: Any) -> Launcher:
        plain = type(grid) is int or (type(grid) is tuple and _INT.issuperset(map(type, grid)))
        if plain and (launcher := self._launchers.get(grid)):
            return launcher
        if modes.current.get().dry:
            return Launcher(self, (0, 0, 0), None)
        launcher = Launcher(self, parse_grid(grid), None)
        if plain:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[grid] = launcher
        return launcher

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._family.parameters.kernel
        raise ArgumentError(f"Kernel {name} needs a grid. Launch it as {name}[grid](...).")

    @functools.cached_property
    def _cutile(self) -> ct.kernel:
        return ct.kernel(self._family.function, **frontend.thaw_options(self._options))

    def __reduce__(self) -> Any:
        """By reference, as a function is."""
        function = self._family.function
        found = under_its_name(function)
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


# So cuTile's export and its JAX call take a tile_kernel, as they took the ct.kernel before it.
for _name in frontend.KERNEL_ATTRIBUTES:
    setattr(TileKernel, _name, property(operator.attrgetter(f"_cutile.{_name}")))


def _made_again(source: Any, do_not_specialize: Collection[str], options: Options) -> TileKernel:
    found = source
    if isinstance(source, tuple):
        found = operator.attrgetter(source[1])(import_module(source[0]))
    found = found._family.function if isinstance(found, TileKernel) else found
    return tile_kernel(found, do_not_specialize=do_not_specialize)._with_options(options)


def split_stream(config: Any) -> tuple[Any, Stream | None]:
    """`kernel[4, 2]` is a grid, so a raw stream handle needs a tuple or a function before it."""
    if type(config) is tuple and len(config) == 2:
        grid, stream = config
        if isinstance(grid, tuple | list) or callable(grid) or not hasattr(stream, "__index__"):
            return grid, parse_stream(stream)
    return config, None
