"""A launch, once its grid and its arguments are known."""

from functools import partial
from typing import Any

from . import backends
from .arrays import Stream, write_marks, written_addresses
from .backends.cuda.shortcuts import MISSES, Shortcuts
from .compiler import frontend
from .core import convention, modes
from .core.arguments import Arguments
from .core.backend import LARGEST_GRID_SIDE, Backend, Grid, Launch
from .core.keys import Options
from .core.specialization import Code, Family


class Kernel:
    """A function with one set of compile options. TileKernel is its public face."""

    def __init__(self, family: Family, options: Options) -> None:
        self.family, self.parameters, self.options = family, family.parameters, options
        self._shortcuts = [Shortcuts(family.parameters), Shortcuts(family.parameters)]
        self._variants: dict[Options, Kernel] = {}

    def options_with(self, **hints: Any) -> Options:
        merged = frontend.thaw_options(self.options) | hints
        return frontend.freeze_options(self.family.function, merged)

    def with_hints(self, **hints: Any) -> "Kernel":
        options = self.options_with(**hints)
        return self._variants.get(options) or self._variants.setdefault(
            options, Kernel(self.family, options)
        )

    def describe(
        self, grid: Grid, stream: Stream | None, args: tuple[Any, ...], starts_early: bool = False
    ) -> Launch:
        """`args` has a value for each parameter."""
        arguments = Arguments(self.parameters, self.options, grid, args)
        return Launch(self.family, grid, stream, arguments, starts_early, args)

    def launch_if_warm(
        self, grid: Grid, stream: Stream | None, args: tuple[Any, ...], starts_early: bool
    ) -> bool:
        try:
            is_ordinary = 0 not in grid and max(grid[1:]) <= LARGEST_GRID_SIDE
            return is_ordinary and self._shortcuts[starts_early].launch(grid, stream, args)
        except MISSES:
            return False

    def launch(
        self, grid: Grid, stream: Stream | None, args: tuple[Any, ...], starts_early: bool = False
    ) -> None:
        if not self.launch_if_warm(grid, stream, args, starts_early):
            launch = self.describe(grid, stream, args, starts_early)
            if code := run(launch):
                self._shortcuts[starts_early].learn(args, launch, code)


def backend_of(launch: Launch) -> Backend:
    backend = backends.resolve(launch.arguments.device, launch.stream)
    backend.check_grid(launch.grid)
    return backend


def run(launch: Launch) -> Any:
    """Passes the launch through the hooks, and executes it."""
    submit: Any = partial(execute, launch)
    for hook in () if modes.current.get().is_unwatched or 0 in launch.grid else modes.hooks:
        submit = partial(hook, launch, submit)
    return submit()


def execute(launch: Launch) -> Code | None:
    """Returns the code that ran, which is none for an empty grid."""
    launch.arguments.require_storage()
    if 0 in launch.grid:
        return None
    code = backend_of(launch).launch(launch)
    for mark, written in write_marks(outputs := convention.outputs(launch.arguments, code.written)):
        mark(written)
    if (log := written_addresses.get()) is not None:  # also for another library's view
        log += [view.address for view in outputs]
    return code
