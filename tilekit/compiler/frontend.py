"""The one adapter to cuda-tile's compiler front end, and the only user of its private names."""

import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

import cuda.tile as ct
from cuda.tile import compilation
from cuda.tile._cext import default_tile_context

from ..errors import ArgumentError, TilekitError

Options = tuple[tuple[str, Any], ...]
"""Sorted by name. A ByTarget value is a sorted tuple of (target, value)."""
BYTECODE_VERSIONS = ("13.1", "13.2", "13.3", "13.4", "13.5")
_DEFAULTS = {"num_ctas": None, "num_worker_warps": None, "occupancy": None, "opt_level": 3}


def unwrap(kernel: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and options of a ct.kernel."""
    options = kernel._compiler_options
    return kernel._pyfunc, {name: getattr(options, name) for name in _DEFAULTS}


def capability_queries() -> list[tuple[Any, str]]:
    """The places where cuda-tile holds its question to the driver about the GPU's architecture."""
    name = "get_compute_capability"
    modules = (module for path, module in list(sys.modules.items()) if path.startswith("cuda.tile"))
    return [(module, name) for module in modules if name in vars(module)]


def compiler_timeout() -> float | None:
    """What ct.compiler_timeout has set."""
    return default_tile_context.config.compiler_timeout_sec


def freeze_options(function: Callable[..., Any], options: dict[str, Any]) -> Options:
    """Has cuTile check the options, and returns those that differ from its defaults."""
    if unknown := options.keys() - _DEFAULTS.keys():
        raise ArgumentError(f"{sorted(unknown)} are no options. Choose from {list(_DEFAULTS)}.")
    ct.kernel(function, **options)

    def frozen(value: Any) -> Any:
        if not isinstance(value, ct.ByTarget):
            return value
        has_default = value._default is None or isinstance(value._default, int)
        default = {"default": value._default} if has_default else {}
        return tuple(sorted((value._by_target | default).items()))

    return tuple((n, frozen(options[n])) for n in sorted(options) if options[n] != _DEFAULTS[n])


def thaw_options(options: Options) -> dict[str, Any]:
    return {name: ct.ByTarget(**dict(v)) if isinstance(v, tuple) else v for name, v in options}


def opt_level(options: Options, architecture: str) -> int:
    level = dict(options).get("opt_level")
    if isinstance(level, tuple):
        level = dict(level).get(architecture, dict(level).get("default"))
    return 3 if level is None else level


def export(
    function: Callable[..., Any],
    options: Options,
    signature: Any,
    version: str,
    architecture: str | None,
    with_lines: bool,
) -> bytes:
    try:
        inspect.findsource(inspect.unwrap(function))
    except OSError:
        raise TilekitError(
            f"Python has no source code for kernel {function.__name__}, and cuTile compiles from"
            " source. Define it in a file or a notebook cell, not with exec or at the plain prompt."
        ) from None
    output = io.BytesIO()
    compilation.export_kernel(
        ct.kernel(function, **thaw_options(options)),
        [signature],
        output,
        gpu_code=architecture,
        output_format="tileir_bytecode",
        bytecode_version=version,
        debug_info="line" if with_lines else "none",
    )
    return output.getvalue()
