"""The one adapter to cuda-tile's compiler front end, and the only user of its private names."""

import builtins
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import cuda.tile as ct
from cuda.tile import compilation
from cuda.tile._cext import default_tile_context

from ..errors import ArgumentError, TilekitError
from ..support.locks import fork_safe_lock
from . import sources

Options = tuple[tuple[str, Any], ...]
"""Sorted by name. A ByTarget value is a sorted tuple of (target, value)."""
BYTECODE_VERSIONS = ("13.1", "13.2", "13.3", "13.4", "13.5")
KERNEL_ATTRIBUTES = ("_annotated_function", "_compiler_options")
"""What cuTile's export and its JAX call read from a ct.kernel."""
OPTIONS = {"num_ctas": None, "num_worker_warps": None, "occupancy": None, "opt_level": 3}

exporting = ContextVar("tilekit.exporting", default=BYTECODE_VERSIONS[-1])
"""The bytecode version that the front end is writing."""
marking_slices = ContextVar("tilekit.marking_slices", default=False)
"""Whether the bytecode is for the sanitizer, which must know each slice's bounds."""
exclusive = fork_safe_lock()
"""Held by the front end and by late imports, whose own locks are not safe to fork."""
_INSPECT_AS_IMPORTED = SimpleNamespace(**vars(inspect) | {"findsource": sources.find})
BUILTINS: dict[str, Callable[..., Any]] = {"len": len, "min": min, "max": max}
"""Python's own, of those that are replaced while an op is traced."""


def has_dependent_launch(version: str) -> bool:
    return BYTECODE_VERSIONS.index(version) >= BYTECODE_VERSIONS.index("13.4")


def unwrap(kernel: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and options of a ct.kernel."""
    options = kernel._compiler_options
    return kernel._pyfunc, {name: getattr(options, name) for name in OPTIONS}


def annotations(function: Callable[..., Any]) -> Sequence[Any]:
    """For each parameter, cuTile's tree of tuple nodes and annotated leaves."""
    return ct.kernel(function)._annotated_function.parameter_annotations


def capability_queries() -> list[tuple[Any, str]]:
    """The places where cuda-tile holds its question to the driver about the GPU's architecture."""
    name = "get_compute_capability"
    modules = (module for path, module in list(sys.modules.items()) if path.startswith("cuda.tile"))
    return [(module, name) for module in modules if name in vars(module)]


def constraints_query() -> tuple[Any, str]:
    """Likewise for its question about a call's arguments."""
    return compilation._signature, "get_parameter_constraints_from_pyargs"


def compiler_timeout() -> float | None:
    """What ct.compiler_timeout has set."""
    return default_tile_context.config.compiler_timeout_sec


def freeze_options(function: Callable[..., Any], options: dict[str, Any]) -> Options:
    """Has cuTile check the options, and returns those that differ from its defaults."""
    if unknown := options.keys() - OPTIONS.keys():
        raise ArgumentError(f"{sorted(unknown)} are no options. Choose from {list(OPTIONS)}.")
    ct.kernel(function, **options)

    def frozen(value: Any) -> Any:
        if not isinstance(value, ct.ByTarget):
            return value
        has_default = value._default is None or isinstance(value._default, int)
        default = {"default": value._default} if has_default else {}
        return tuple(sorted((value._by_target | default).items()))

    return tuple((n, frozen(options[n])) for n in sorted(options) if options[n] != OPTIONS[n])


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
        sources.find(inspect.unwrap(function))
    except OSError:
        raise TilekitError(
            f"Python has no source code for kernel {function.__name__}, and cuTile compiles from"
            " source. Define it in a file or a notebook cell, not with exec or at the plain prompt."
        ) from None
    with exclusive, _with_pythons_builtins(), _afresh(function, version):
        compilation.export_kernel(
            ct.kernel(function, **thaw_options(options)),
            [signature],
            output := io.BytesIO(),
            gpu_code=architecture,
            output_format="tileir_bytecode",
            bytecode_version=version,
            debug_info="line" if with_lines else "none",
        )
    return output.getvalue()


def small_matmul(version: str, architecture: str) -> bytes:
    def square(x: ct.Array) -> None:
        tile = ct.load(x, (0, 0), (64, 64))
        ct.store(x, (0, 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)).astype(x.dtype))

    array = compilation.ArrayConstraint(
        ct.float16,
        2,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
    )
    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature([array], convention, "square")
    return export(square, (), signature, version, architecture, with_lines=False)


@contextmanager
def _with_pythons_builtins() -> Iterator[None]:
    """torch.export replaces some, as does the search for an op's shapes. cuTile knows them by
    identity, and keeps those that it finds when its passes are imported."""
    current = vars(builtins)
    replaced = {name: current[name] for name, own in BUILTINS.items() if current[name] is not own}
    current.update(BUILTINS)
    try:
        yield
    finally:
        current.update(replaced)


@contextmanager
def _afresh(function: Callable[..., Any], version: str) -> Iterator[None]:
    from cuda.tile._passes import ast2hir

    _teach_divisible_scalars()
    _teach_marked_slices()
    # cuTile keeps each parsed function with the globals that it had then. Ours never change.
    if not function.__globals__.get("__name__", "").startswith("tilekit."):
        ast2hir.get_function_hir.cache_clear()
    token, ast2hir.inspect = exporting.set(version), _INSPECT_AS_IMPORTED
    try:
        yield
    except ct.TileError as error:
        cause: BaseException | None = error
        while isinstance(cause, ct.TileError):  # cuTile calls an error of ours an internal one
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, TilekitError):
            raise cause from None
        raise
    finally:
        ast2hir.inspect = inspect
        exporting.reset(token)


@dataclass(frozen=True)
class DivisibleScalar(compilation.ScalarConstraint):
    dtype: Any
    divisor: int


@cache
def _teach_divisible_scalars() -> None:
    """A signature can say that an array's sizes are divisible, and not that a scalar is.

    So cuTile's dataflow analysis is told directly, and then states the assumption as it does for
    sizes. Signatures without a DivisibleScalar are analysed as before.
    """
    from cuda.tile._passes import dataflow_analysis as analysis

    register = analysis._register_leaf_param

    def register_with_divisor(state: Any, constraint: Any, variables: Any, aliases: Any) -> None:
        if not isinstance(constraint, DivisibleScalar):
            return register(state, constraint, variables, aliases)
        known = analysis.ALWAYS_TRUE_PREDICATE.replace(div_by=constraint.divisor)
        state.tracker.update(variables[0], known)
        return state.list_array_tracker.update(variables[0], analysis.ALWAYS_TRUE_AGG_PREDICATE)

    analysis._register_leaf_param = register_with_divisor


@cache
def _teach_marked_slices() -> None:
    """cuTile drops a slice's length if nothing uses it, and folds a constant start away.

    So while `marking_slices`, the slice's address gets `(start & length) & (axis & 0)` added to it.
    The interpreter reads the three from that, and removes it.
    """
    from cuda.tile._ir import arithmetic_ops, ops

    implementations = ops.tile_impl_registry.op_implementations
    plain = implementations[ct.Array.slice]

    def both(*operands: Any) -> Any:
        wide = (ops.astype(operand, ct.int64) for operand in operands)
        return arithmetic_ops.binary_bitwise_tensorlike_raw("and_", *wide)

    @wraps(plain)
    def marked(array: Any, axis: Any, start: Any, stop: Any) -> Any:
        result = plain(array, axis, start, stop)
        if not marking_slices.get():
            return result
        value, number = result.get_aggregate(), axis.get_constant() % array.get_type().ndim
        zero = both(*map(ops.loosely_typed_const, (number, 0)))
        base = ops.pointer_offset(value.base_ptr, both(both(start, value.shape[number]), zero))
        return ops.make_array_value(array.get_type(), base, value.shape, value.strides)

    implementations[ct.Array.slice] = marked
