"""What `kernel[grid]` gives: the calls that launch, warm, bind and inspect."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from . import launching, symbolic
from .arrays import Stream, Watch, is_tracing, untraced
from .backends.cuda import tracing
from .backends.cuda.cubins import Cubin
from .core import modes
from .core.backend import Launch
from .core.keys import CacheKey
from .errors import ArgumentError

if TYPE_CHECKING:
    from .inspection import Report


class Launcher:
    """A kernel with its grid, its stream and its launch options. Call it to launch."""

    __slots__ = ("_grid", "_kernel", "_starts_early", "_stream")

    def __init__(
        self, kernel: Any, grid: Any, stream: Stream | None = None, starts_early: bool = False
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._stream = stream
        self._starts_early = starts_early

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        kernel = self._kernel
        if kwargs or len(args) != kernel.arity:
            args = kernel.binder(args, kwargs)
        return kernel.path.call(self._grid, self._stream, self._starts_early, args)

    def with_options(self, *, programmatic_dependent_launch: bool = False) -> Self:
        """This launch, allowed to start before the kernel ahead of it on its stream has ended."""
        starts_early = bool(programmatic_dependent_launch)
        return type(self)(self._kernel, self._grid, self._stream, starts_early)

    def key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """The key of the specialization that these arguments get. It compiles nothing."""
        return describe(self, args, kwargs).arguments.key

    def warmup(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """Compiles and loads what these arguments need, and launches nothing."""
        passed = self._kernel.binder(args, kwargs)
        if (dry := modes.current.get().dry) is None:
            return self._kernel.warm(self._grid, self._stream, passed)
        if dry.only_finds_shapes:
            return None  # type: ignore[return-value]
        dry.launch(self._kernel, self._grid, self._stream, passed)
        return describe(self, args, kwargs).arguments.key

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """A callable that launches with these arguments, which it keeps alive, already packed."""
        if modes.current.get().dry:
            self.warmup(*args, **kwargs)
            return partial(self, *args, **kwargs)
        launch = describe(self, args, kwargs, to_run=True)
        launch.arguments.require_storage()
        for view in launch.arguments.views:
            if view.is_copy:
                raise view.stale_copy("`bind`")
        return _bound(launch)

    def inspect(self, /, *args: Any, **kwargs: Any) -> "Report":
        """Compiles for the target or the GPU, and says what will make the launch slow."""
        from .inspection import inspect

        return inspect(describe(self, args, kwargs))


def _bound(launch: Launch) -> Callable[[], None]:
    """On a GPU it keeps the code that it has now, whatever mode it is called in."""
    watch = Watch(launch.arguments.views)
    code: Any = 0 not in launch.grid and launching.backend_of(launch).prepare(launch)
    is_on_gpu = isinstance(code, Cubin) and launch.arguments.device >= 0

    def general() -> tuple[None, bool]:
        watch.check()
        if not modes.current.get().dry:
            launching.run(launch)
        return None, is_on_gpu and modes.are_default()

    def record() -> None:
        watch.check()
        symbolic.assume(False, "{}.get().dry or {}", modes.current, modes.hooks)
        tracing.record([(launch, code)], launch.arguments.device)

    path = symbolic.WarmPath(general, record)
    if is_on_gpu:
        path.learn()

    def bound() -> None:
        return untraced(path.call)() if is_tracing() else path.call()

    weakref.finalize(bound, path.close).atexit = False
    return bound


def describe(
    launcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool = False
) -> Launch:
    """The launch that a call of any `kernel[grid]` asks for. Only one that is `to_run` may tune."""
    if not isinstance(launcher, Launcher):
        raise ArgumentError(f"`launcher` is {launcher!r}. Pass kernel[grid], with the grid.")
    kernel = launcher._kernel
    launch = kernel.describe(launcher._grid, launcher._stream, kernel.binder(args, kwargs), to_run)
    return launch._replace(starts_early=launcher._starts_early)


def kernel_name(launcher: Launcher) -> str:
    return launcher._kernel.family.parameters.kernel
