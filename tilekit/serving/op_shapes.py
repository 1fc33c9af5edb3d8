"""Runs a custom op on tensors with no data, for its output shapes, without fixing any size."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from ..compiler import frontend
from ..core import modes

SkippedLaunch = Callable[[Callable[..., Any], tuple[Any, ...]], None]
"""Takes the function from a call's arguments to its Launch, and those arguments."""


def is_being_compiled() -> bool:
    return bool(torch._guards.TracingContext.try_get())


class _Shapes(modes.DryRun):
    only_finds_shapes = True

    def __init__(self, skip: SkippedLaunch, shape_env: Any) -> None:
        self._skip, self._shape_env = skip, shape_env

    def launch(self, launchable: Any, grid: Any, stream: Any, passed: tuple[Any, ...]) -> None:
        self._skip(partial(launchable.describe, grid, stream), passed)

    def operation(self, request: Any, plan: Any, device: int, stream: Any) -> None:
        """It writes only what it is given as `out`."""

    def function(self, tuner: Any, passed: tuple[Any, ...]) -> Any:
        """All configurations give the same shapes, so what the filter asks need not be guarded."""
        call, space = tuner.call(passed), tuner.space
        with self._shape_env.suppress_guards() if self._shape_env else contextlib.nullcontext():
            accepted = (own for own in space.variants if space.accepts(own, call.values))
            variant = next(accepted, space.variants[0])
        return call.run(variant)


@contextlib.contextmanager
def finding_shapes(skip: SkippedLaunch, args: Any) -> Iterator[None]:
    sizes = (size for leaf in tree_leaves(args) for size in getattr(leaf, "shape", [leaf]))
    shape_env = next((size.node.shape_env for size in sizes if type(size) is torch.SymInt), None)
    patch = _with_symbolic_builtins() if shape_env else contextlib.nullcontext()
    with modes.dry_run(_Shapes(skip, shape_env)), patch:
        yield


@contextlib.contextmanager
def _with_symbolic_builtins() -> Iterator[None]:
    """Python's `len`, `min` and `max` would fix a symbolic size, or guard on it. torch.compile
    replaces them in the code that it reads, and it does not read an op."""
    symbolic: dict[str, Any] = {
        "len": _length,
        "min": _picking(frontend.BUILTINS["min"], torch.sym_min),
        "max": _picking(frontend.BUILTINS["max"], torch.sym_max),
    }
    # The front end swaps the builtins too, so another thread's must not overlap this one.
    with frontend.exclusive, mock.patch.multiple(builtins, **symbolic):
        yield


def _is_called_by_the_op() -> bool:
    """And not by torch or tilekit, or in another thread."""
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    is_here = isinstance(modes.current.get().dry, _Shapes)
    return is_here and package not in ("torch", "tilekit", "sympy")


def _length(value: Any, /) -> Any:
    is_symbolic = isinstance(value, torch._subclasses.FakeTensor) and _is_called_by_the_op()
    return value.shape[0] if is_symbolic and value.dim() else frontend.BUILTINS["len"](value)


def _picking(plain: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(*args: Any, **kwargs: Any) -> Any:
        kinds = {*map(type, args)}
        are_sizes = torch.SymInt in kinds and kinds <= {int, torch.SymInt} and not kwargs
        if are_sizes and _is_called_by_the_op():
            return functools.reduce(symbolic, args)
        return plain(*args, **kwargs)

    return pick
