"""The decorator, and the kernel that it returns."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, overload

import cuda.tile as ct

from .arrays import Stream, is_tracing, parse_stream, untraced
from .compiler import frontend
from .core.backend import LARGEST_GRID
from .core.identity import under_its_name
from .core.keys import CacheKey, Options
from .core.parameters import Parameters, names_in
from .core.specialization import Family
from .errors import ArgumentError
from .launcher import Launcher
from .launching import Kernel, Launchable, parse_grid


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
    return TileKernel(Kernel(family, frontend.freeze_options(function, options)))


class TileKernel:
    """What `tile_kernel` returns. Launch it as `kernel[grid]` or `kernel[grid, stream]`."""

    def __init__(self, kernel: Kernel) -> None:
        functools.update_wrapper(self, kernel.family.function)
        self._kernel, self._family = kernel, kernel.family
        self._launchable: Launchable = kernel
        self._launcher_type = Launcher
        self._latest: tuple[Any, Any] = object(), None
        self._variants: dict[Options, TileKernel] = {}

    @property
    def specializations(self) -> list[CacheKey]:
        """The keys compiled so far, in order."""
        return list(self._family.ready)

    def replace_hints(self, **options: Any) -> "TileKernel":
        """This kernel with other compile options. The two share their specializations."""
        return self._with_options(self._kernel.options_with(**options))

    def _with_options(self, frozen: Options) -> "TileKernel":
        """Pickles name this method."""
        return self._variants.get(frozen) or self._variants.setdefault(
            frozen, TileKernel(Kernel(self._family, frozen))
        )

    def __getitem__(self, config: Any) -> Any:
        """Takes a grid, or a grid and a stream."""
        if is_tracing():
            return untraced(self.__getitem__)(config)
        if config is (latest := self._latest)[0]:
            return latest[1]
        for size in config if type(config) is tuple and 0 < len(config) < 4 else (config,):
            if type(size) is not int or not 0 <= size <= LARGEST_GRID:
                return self._launcher_type(self._launchable, *split_stream(config))
        if config != latest[0]:
            latest = self._latest = config, self._launcher_type(self._launchable, config)
        return latest[1]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._family.parameters.kernel
        raise ArgumentError(f"Kernel {name} needs a grid. Launch it as {name}[grid](...).")

    @functools.cached_property
    def cutile(self) -> ct.kernel:
        """The plain `ct.kernel` with the same options, for cuTile's own calls."""
        return ct.kernel(self._family.function, **frontend.thaw_options(self._kernel.options))

    def __reduce__(self) -> Any:
        """By reference, as a function is."""
        function = self._family.function
        found = under_its_name(function)
        if found is self:
            return function.__qualname__
        if isinstance(found, TileKernel) and found._family is self._family:
            return TileKernel._with_options, (found, self._kernel.options)
        varying = self._family.parameters.do_not_specialize
        if isinstance(found, ct.kernel | TileKernel):  # the name is another wrapper's
            return _made_again, (
                (function.__module__, function.__qualname__),
                varying,
                self._kernel.options,
            )
        return _made_again, (function, varying, self._kernel.options)

    def __deepcopy__(self, memo: Any) -> "TileKernel":
        return self

    def __repr__(self) -> str:
        function = self._family.function
        return f"<tile_kernel {function.__module__}.{function.__qualname__}>"


# So cuTile's export and its JAX call take a tile_kernel, as they took the ct.kernel before it.
for _name in frontend.KERNEL_ATTRIBUTES:
    setattr(TileKernel, _name, property(operator.attrgetter(f"cutile.{_name}")))


def kernel_of(value: Any, subject: str = "`kernel` is") -> Kernel:
    if not isinstance(value, TileKernel):
        raise ArgumentError(f"{subject} {value!r}. Pass what tile_kernel returns.")
    return value._kernel


def _made_again(source: Any, do_not_specialize: Collection[str], options: Options) -> TileKernel:
    """Pickles name this function."""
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
            return _checked(grid), parse_stream(stream)
    return _checked(config), None


def _checked(grid: Any) -> Any:
    return grid if callable(grid) else parse_grid(grid)
