"""The one adapter to cuda-tile's compiler front end, and the only user of its private names."""

import dataclasses
import hashlib
import inspect
import io
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import cuda.tile as ct
from cuda.tile import compilation
from cuda.tile._cext import default_tile_context

from tilekit_reference import HIDDEN_FILE_PREFIX, VERSION

from .errors import ArgumentError, TilekitError
from .keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, Options, ScalarKey
from .parameters import Parameters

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


def opt_level(key: CacheKey, target: str) -> int:
    level = key.options.get("opt_level")
    if isinstance(level, dict):
        level = level.get(target, level.get("default"))
    return 3 if level is None else level


def symbol(key: CacheKey) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", key.kernel) + "_tilekit"


def export(
    function: Callable[..., Any],
    parameters: Parameters,
    key: CacheKey,
    version: str,
    target: str | None,
    debug_info: Literal["line", "none"] = "line",
) -> bytes:
    try:
        inspect.findsource(inspect.unwrap(function))
    except OSError:
        raise TilekitError(
            f"Python has no source code for kernel {key.kernel}, and cuTile compiles from source."
            " Define it in a file or a notebook cell, not with exec or at the plain prompt."
        ) from None

    def run(entry: Callable[..., Any]) -> bytes:
        output = io.BytesIO()
        compilation.export_kernel(
            ct.kernel(entry, **thaw_options(key._options)),
            [_signature(key)],
            output,
            gpu_code=target,
            output_format="tileir_bytecode",
            bytecode_version=version,
            debug_info=debug_info,
        )
        has_rank_zero = any(
            isinstance(leaf, ArrayKey) and not leaf.shape for _, leaf in key._leaves
        )
        if has_rank_zero and version == VERSION:
            from tilekit_reference.bytecode.rank_zero import mend_rank_zero

            return mend_rank_zero(output.getvalue())
        return output.getvalue()

    if not any(isinstance(leaf, ScalarKey) and leaf.divisor > 1 for _, leaf in key._leaves):
        return run(function)
    try:
        return run(_with_scalar_hints(function, parameters, key))
    except ct.TileError:
        pass  # the kernel alone gives the same error without the wrapper's frame
    return run(function)


def _rebuild(
    key: CacheKey, leaf: Callable[[str, Leaf], Any], aggregate: Callable[[type, list[Any]], Any]
) -> list[Any]:
    """One result for each parameter, built from its leaves up."""
    leaves: Iterator[tuple[str, Leaf]] = iter(key._leaves)

    def build(node: Aggregate | None) -> Any:
        if node is None:
            return leaf(*next(leaves))
        return aggregate(node.type, [build(item) for item in node.items])

    return [build(node) for node in key._layout]


def _signature(key: CacheKey) -> Any:
    def constraints(groups: tuple[tuple[str, ...], ...]) -> list[Any]:
        return _rebuild(
            key,
            lambda name, leaf: _constraint(leaf, [g[0] for g in groups if name in g]),
            lambda cls, items: (
                compilation.TupleConstraint(items)
                if cls is tuple
                else compilation.DataclassConstraint(cls, items)
            ),
        )

    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature(constraints(()), convention, symbol(key))
    # The constructor overlooks dataclass fields, and then refuses their partners' alias groups.
    object.__setattr__(signature, "parameters", tuple(constraints(key._aliases)))
    return signature


def _constraint(leaf: Leaf, alias_groups: list[str]) -> Any:
    if isinstance(leaf, ConstantKey):
        return compilation.ConstantConstraint(leaf.value)
    if not isinstance(leaf, ArrayKey):
        return compilation.ScalarConstraint(getattr(ct, leaf.dtype))
    array = compilation.ArrayConstraint(
        getattr(ct, leaf.dtype),
        len(leaf.shape),
        index_dtype=getattr(ct, leaf.index_dtype),
        stride_lower_bound_incl=0,
        alias_groups=alias_groups,
        may_alias_internally=leaf.overlaps_itself or leaf.elements_overlap,
        stride_constant=leaf.strides,
        shape_constant=leaf.shape,
        stride_divisible_by=leaf.stride_divisors,
        shape_divisible_by=leaf.extent_divisors,
        base_addr_divisible_by=leaf.address_divisor,
    )
    if not leaf.is_list:
        return array
    overlap = leaf.elements_overlap
    return compilation.ListConstraint(array, alias_groups=(), elements_may_alias=overlap)


def _with_scalar_hints(
    function: Callable[..., Any], parameters: Parameters, key: CacheKey
) -> Callable[..., Any]:
    """A signature cannot say that a scalar is divisible, so a generated entry point does."""

    def hinted(name: str, leaf: Leaf) -> str:
        divisible = isinstance(leaf, ScalarKey) and leaf.divisor > 1
        return f"tilekit_assume({name}, {leaf[1]})" if divisible else name

    def joined(cls: type, items: list[str]) -> str | None:
        return (
            None
            if dataclasses.is_dataclass(cls) or None in items
            else f"({''.join(f'{i}, ' for i in items)})"
        )

    passed = [
        parameters.passing(name, expression or name)
        for name, expression in zip(parameters.names, _rebuild(key, hinted, joined), strict=True)
    ]
    source = (
        f"def entry({', '.join(parameters.names)}):\n    return tilekit_body({', '.join(passed)})\n"
    )
    file = f"{HIDDEN_FILE_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"tilekit_assume": ct.assume_divisible_by, "tilekit_body": function}
    exec(compile(source, file, "exec"), scope)
    scope["entry"].__annotations__ = parameters.annotations
    return scope["entry"]
