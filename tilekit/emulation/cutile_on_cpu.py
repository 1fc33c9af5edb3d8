"""ct.launch and ct.tune, served by the reference backend."""

import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import cuda.tile as ct
import numpy as np
from cuda.tile import compilation

from tilekit_reference.sanitizer import SanitizerError

from ..arrays import parse_stream
from ..arrays.torch_state import is_tensor, is_tracing, untraced
from ..compiler import frontend
from ..core import modes
from ..core.arguments import Arguments
from ..core.backend import Launch
from ..core.keys import details
from ..core.parameters import Parameters
from ..core.signature import signature
from ..core.specialization import Family
from ..errors import ArgumentError
from ..launcher import Launcher, describe
from ..launching import Kernel
from ..support import caller
from . import cupy_arrays, mixing, timing, torch_placement
from .device import Gpu
from .patches import Patches

_wrapped: dict[tuple[Any, ...], Kernel] = {}


def plain_launcher(kernel: Any, grid: Any, stream: Any = None) -> Launcher:
    """Gives what ct.launch takes the form of a tile_kernel."""
    if not isinstance(kernel, ct.kernel):
        raise ArgumentError(f"ct.launch takes a ct.kernel, and `kernel` is {kernel!r}.")
    function, options = frontend.unwrap(kernel)
    is_trial = mixing.is_allowed.get()
    if (identity := (function, repr(options), is_trial)) not in _wrapped:
        # Hints change no result, and each new one would run the front end again.
        parameters = Parameters(function, inspect.signature(function).parameters)
        # assert_matches' launches belong in no manifest.
        family = Family(function, parameters, listed=not is_trial)
        family.is_plain_cutile = True
        _wrapped[identity] = Kernel(family, frontend.freeze_options(function, options))
    return Launcher(_wrapped[identity], 1 if grid == () else grid, parse_stream(stream))


def with_cutiles_hints(launch: Launch) -> Arguments:
    """ct.launch gives hints for arrays, and none for scalars."""
    named = zip(launch.family.parameters.names, launch.args, strict=True)
    parameters = Parameters(launch.family.function, [n for n, v in named if isinstance(v, int)])
    return Arguments(parameters, details(launch.arguments.key).options, launch.grid, launch.args)


def _constraints(kernel: Any, args: tuple[Any, ...], convention: Any) -> list[Any]:
    """What KernelSignature.from_kernel_args would learn from the driver."""
    key = with_cutiles_hints(describe(plain_launcher(kernel, 1), args, {})).key
    return [
        compilation.ScalarConstraint(own.dtype) if type(own) is frontend.DivisibleScalar else own
        for own in signature(key).parameters
    ]


def install(patches: Patches, target: str | None, gpu: Gpu) -> None:
    def launch(
        stream: Any,
        grid: Any,
        kernel: Any,
        args: Sequence[Any],
        /,
        *,
        programmatic_dependent_launch: bool = False,
    ) -> None:
        options = {"programmatic_dependent_launch": programmatic_dependent_launch}
        if is_tracing():
            return untraced(launch)(stream, grid, kernel, args, **options)
        launcher = plain_launcher(kernel, grid).with_options(**options)
        if not mixing.is_allowed.get():
            _warn_of_host_arrays(frontend.unwrap(kernel)[0], args)
            timing.note_if_timed()
        # Kernels in the wild count on undetermined padding being finite, as it is on a GPU.
        with modes.changed(backend="reference", target=target, finite_padding=True):
            return launcher(*args)

    def search(
        search_space: Sequence[Any],
        stream: Any,
        grid_fn: Callable[[Any], Any],
        kernel: Any,
        args_fn: Callable[[Any], Any],
        hints_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        """The first configuration that works wins. A GPU may pick any, so all are sanitized."""
        if len(search_space) == 0:
            raise ValueError("Search space is empty.")
        successes, failures = [], []
        for config in search_space:
            grid, args = grid_fn(config), args_fn(config)
            chosen = kernel if isinstance(kernel, ct.kernel) else kernel(config)
            chosen = chosen.replace_hints(**(hints_fn(config) if hints_fn else {}))
            started = time.perf_counter()
            try:
                launch(stream, grid, chosen, args)
            except SanitizerError as error:
                error.add_note(f"It was found while tuning, with the configuration {config!r}.")
                raise
            except Exception as error:
                failures.append((config, type(error), str(error)))
                continue
            elapsed = (time.perf_counter() - started) * 1e6
            successes.append(
                ct.tune.Measurement(
                    config=config, mean_us=elapsed, num_samples=1, error_margin_us=0
                )
            )
            if not modes.is_sanitizing():
                break
        if not successes:
            raise ValueError(
                f"No valid config found in search space. The first failure: {failures[0]}"
            )
        timing.note()
        return ct.tune.TuningResult(
            best=successes[0], successes=tuple(successes), failures=tuple(failures)
        )

    patches.attribute(ct, "launch", launch)
    patches.attribute(ct.tune, "exhaustive_search", search)
    patches.attribute(*frontend.constraints_query(), _constraints)
    patches.item(os.environ, "TILEKIT_BACKEND", "reference")
    for module, name in frontend.capability_queries():
        patches.attribute(module, name, lambda device_id=0: (gpu.major, gpu.minor))


def _is_on_host(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_on_host, value))
    if is_tensor(value):
        return value.is_cpu and not torch_placement.is_on_gpu(value)
    return isinstance(value, np.ndarray) and not isinstance(value, cupy_arrays.ndarray)


def _warn_of_host_arrays(function: Any, args: Sequence[Any]) -> None:
    parameters = function.__code__.co_varnames
    if names := [f"`{n}`" for n, v in zip(parameters, args, strict=False) if _is_on_host(v)]:
        caller.warn(
            f"Kernel {function.__name__} was given host memory for {', '.join(names)}. That works"
            ' here, but on a GPU ct.launch refuses it. Use device="cuda", or a CuPy array.'
        )
