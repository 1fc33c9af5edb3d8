"""The general path of a launch, and the trace of it that becomes its warm path."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from . import backends, symbolic
from .arrays import Stream, any_bits, mark_written
from .backends.cuda import tracing
from .compiler import frontend
from .core import convention, modes
from .core.arguments import Arguments
from .core.backend import LARGEST_GRID, Backend, Grid, Launch, Need
from .core.keys import CacheKey, Options
from .core.parameters import Binder
from .core.specialization import Family
from .errors import ArgumentError

Passed = tuple[Any, ...]
"""A value for each parameter that callers pass."""


class Launchable(ABC):
    """What is behind a TileKernel: a kernel, or a tuner that chooses among several."""

    def __init__(self, family: Family, binder: Binder) -> None:
        self.family, self.binder, self.arity = family, binder, binder.arity
        self.path = symbolic.WarmPath(self._launch, self._record)
        """Its `call` launches. It takes the grid, the stream, `starts_early` and the Passed."""

    @abstractmethod
    def describe(
        self, grid: Any, stream: Stream | None, passed: Passed, to_run: bool = False
    ) -> Launch:
        """`grid` may be a function. Only a launch that is `to_run` may be tuned first."""

    def needs(self, demand: Any, grid: Any, stream: Stream | None, passed: Passed) -> list[Need]:
        """The Needs that are certain. A tuner enters the others in `demand`."""
        launch = self.describe(grid, stream, passed)
        return [Need(launch.specialization, backends_to_warm(launch))]

    def warm(self, grid: Any, stream: Stream | None, passed: Passed) -> CacheKey:
        launch = self.describe(grid, stream, passed, to_run=True)
        for backend in backends_to_warm(launch):
            backend.warm(launch.specialization)
        launch.family.optional.discard(launch.arguments.key)
        return launch.arguments.key

    def _launch(
        self, grid: Any, stream: Stream | None, starts_early: bool, passed: Passed
    ) -> tuple[None, bool]:
        if dry := modes.current.get().dry:
            dry.launch(self, grid, stream, passed)
            return None, False
        launch = self.describe(grid, stream, passed, to_run=True)
        run(launch._replace(starts_early=starts_early))
        return None, suits_warm_path(launch)

    def _record(self, grid: Any, stream: Stream | None, starts_early: bool, passed: Passed) -> None:
        require_default_modes()
        record([self.describe(grid, stream, passed)._replace(starts_early=starts_early)])


class Kernel(Launchable):
    """A function with one set of compile options."""

    def __init__(self, family: Family, options: Options) -> None:
        super().__init__(family, family.parameters.binder)
        self.options = options

    def options_with(self, **hints: Any) -> Options:
        merged = frontend.thaw_options(self.options) | hints
        return frontend.freeze_options(self.family.function, merged)

    def describe(
        self, grid: Any, stream: Stream | None, passed: Passed, to_run: bool = False
    ) -> Launch:
        parameters = self.family.parameters
        grid = grid_for(grid, dict(zip(self.binder.names, passed, strict=True)))
        args = parameters.with_grid(grid, passed)
        arguments = Arguments(parameters, self.options, grid, args)
        return Launch(self.family, grid, stream, arguments, False, args)


def grid_for(grid: Any, values: dict[str, Any]) -> Grid:
    """From what the kernel was indexed with, and its arguments by name."""
    return parse_grid(
        grid if isinstance(grid, int | tuple) or not callable(grid) else symbolic.call(grid, values)
    )


def parse_grid(grid: Any) -> Grid:
    if (dry := modes.current.get().dry) and dry.only_finds_shapes:
        return 0, 0, 0
    try:
        given = grid if isinstance(grid, tuple | list) else (grid,)
        sizes = [size if size.__class__ is int else operator.index(size) for size in given]
    except TypeError:
        sizes = []
    if not (1 <= len(sizes) <= 3 and symbolic.is_between(-1, any_bits(sizes), LARGEST_GRID + 1)):
        raise ArgumentError(
            f"`grid` is {grid!r}. Pass an int, a tuple of one to three ints from 0 to 2^24 - 1, or"
            " a function that returns one. A raw stream handle goes as kernel[(n,), handle]."
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def suits_warm_path(launch: Launch) -> bool:
    """Whether a launch that has just run is worth a trace."""
    return launch.arguments.device >= 0 and 0 not in launch.grid and modes.are_default()


def require_default_modes() -> None:
    """The first guard of every trace."""
    if not modes.are_default():
        raise symbolic.UntraceableError("A mode, a hook or TILEKIT_BACKEND changes the launch.")


def record(launches: Sequence[Launch]) -> int:
    """Adds launches that have just run on one GPU to the trace. Returns their stream."""
    pairs = []
    for launch in launches:
        if 0 not in launch.grid:
            backend = backend_of(launch)
            pairs.append((launch, launch.family.warm_code(launch.arguments.key, backend.target)))
    return tracing.record(pairs, launches[0].arguments.device)


def backend_of(launch: Launch) -> Backend:
    backend = backends.resolve(launch.arguments.device, launch.stream)
    backend.check_grid(launch.grid)
    return backend


def backends_to_warm(launch: Launch) -> tuple[Backend, ...]:
    chosen = backends.resolve_for_warmup(launch.arguments.device, launch.stream)
    for backend in chosen:
        backend.check_grid(launch.grid)
    return tuple(chosen)


def run(launch: Launch) -> None:
    """Passes the launch through the hooks, and executes it."""
    if own := modes.current.get().submit:
        return own(launch)
    submit: Any = partial(execute, launch)
    for hook in () if modes.current.get().is_unwatched or 0 in launch.grid else modes.hooks:
        submit = partial(hook, launch, submit)
    submit()


def execute(launch: Launch) -> None:
    launch.arguments.require_storage()
    if 0 not in launch.grid:
        code = backend_of(launch).launch(launch)
        mark_written(convention.outputs(launch.arguments, code.written))
