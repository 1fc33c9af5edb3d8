"""`autotune`: a kernel or a function that picks its own configuration."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

import cuda.tile as ct

from ..core.parameters import names_in
from ..errors import ArgumentError
from ..kernel import TileKernel
from .configs import checked_configs
from .functions import TunedFunction
from .kernels import Autotuner  # pickles of release 0.2 name it here
from .space import Key, Values
from .tolerance import Tolerance

_ONLY_IN_KERNELS = ("bid", "load", "store", "gather", "scatter", "arange", "mma", "atomic_add")


def autotune(
    configs: Iterable[Mapping[str, Any]],
    *,
    key: Key = None,
    filter: Callable[[Values], Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Collection[str] = (),
) -> Callable[[Any], Any]:
    """Decorates a tile_kernel, or a function that launches kernels. Callers leave out the
    parameters that the configurations set.

    `filter` takes the arguments and a configuration, by name, and says whether it suits them.
    `key` names the arguments whose sizes decide the choice, or is a function of the arguments.
    The results of the configurations must agree, within `rtol` and `atol`, except in `ignore`.
    """
    listed = checked_configs(configs)
    if filter is not None and not callable(filter):
        raise ArgumentError(f"`filter` is {filter!r}. Pass a function of the arguments by name.")
    tolerance = Tolerance(rtol, atol, names_in("ignore", ignore)).checked()
    key = key if key is None or callable(key) else names_in("key", key)

    def decorate(tuned: Any) -> Autotuner | TunedFunction:
        is_kernel = isinstance(tuned, TileKernel) and not isinstance(tuned, Autotuner)
        is_function = inspect.isfunction(tuned) or inspect.ismethod(tuned)
        if not (is_kernel or is_function) or (is_function and _is_tile_code(tuned)):
            raise ArgumentError(
                f"autotune takes a tile_kernel or a function that launches kernels, not {tuned!r}."
                " Put @tile_kernel below it, once. A custom_op goes above it."
            )
        names = [*inspect.signature(tuned).parameters, *["result"] * is_function]
        if unknown := {n for n in tolerance.ignored if n.partition("[")[0] not in names}:
            raise ArgumentError(f"`ignore` names {sorted(unknown)}. Choose from {names}.")
        return (Autotuner if is_kernel else TunedFunction)(tuned, listed, key, filter, tolerance)

    return decorate


def _is_tile_code(function: Any) -> bool:
    """Whether its own body uses an operation that only a kernel can."""
    operations = [getattr(ct, name) for name in _ONLY_IN_KERNELS]
    for one, after in pairwise(dis.get_instructions(function)):
        value = function.__globals__.get(one.argval) if one.opname == "LOAD_GLOBAL" else None
        is_module = value is ct or (one.opname == "LOAD_DEREF" and one.argval == "ct")
        if (is_module and after.argval in _ONLY_IN_KERNELS) or any(value is f for f in operations):
            return True
    return False
