"""ct.launch and ct.tune, served by the reference backend."""

import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import cuda.tile as ct

from ..compiler import frontend
from ..core import modes
from ..errors import ArgumentError
from ..kernel import TileKernel, tile_kernel
from .patches import Patches


def install(patches: Patches, target: str | None, capability: tuple[int, int]) -> None:
    wrapped: dict[tuple[Any, ...], TileKernel] = {}

    def launch(
        stream: Any,
        grid: Any,
        kernel: Any,
        args: Sequence[Any],
        /,
        *,
        programmatic_dependent_launch: bool = False,
    ) -> None:
        if not isinstance(kernel, ct.kernel):
            raise ArgumentError(f"ct.launch takes a ct.kernel, and `kernel` is {kernel!r}.")
        function, options = frontend.unwrap(kernel)
        identity = function, repr(options)
        if identity not in wrapped:
            # Hints change no result, and each new one would run the front end again.
            names = inspect.signature(function).parameters
            wrapped[identity] = tile_kernel(kernel, do_not_specialize=names)
        # Kernels in the wild count on undetermined padding being finite, as it is on a GPU.
        with modes.changed(backend="reference", target=target, finite_padding=True):
            wrapped[identity][1 if grid == () else grid](*args)

    def first_that_works(
        search_space: Sequence[Any],
        stream: Any,
        grid_fn: Callable[[Any], Any],
        kernel: Any,
        args_fn: Callable[[Any], Any],
        hints_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        if len(search_space) == 0:
            raise ValueError("Search space is empty.")
        failures = []
        for config in search_space:
            grid, args = grid_fn(config), args_fn(config)
            chosen = kernel if isinstance(kernel, ct.kernel) else kernel(config)
            chosen = chosen.replace_hints(**(hints_fn(config) if hints_fn else {}))
            started = time.perf_counter()
            try:
                launch(stream, grid, chosen, args)
            except Exception as error:
                failures.append((config, type(error), str(error)))
                continue
            elapsed = (time.perf_counter() - started) * 1e6
            best = ct.tune.Measurement(
                config=config, mean_us=elapsed, num_samples=1, error_margin_us=0
            )
            return ct.tune.TuningResult(best=best, successes=(best,), failures=tuple(failures))
        raise ValueError(f"No valid config found in search space. The first failure: {failures[0]}")

    patches.attribute(ct, "launch", launch)
    patches.attribute(ct.tune, "exhaustive_search", first_that_works)
    patches.item(os.environ, "TILEKIT_BACKEND", "reference")
    for module, name in frontend.capability_queries():
        patches.attribute(module, name, lambda device_id=0: capability)
