"""How a stored file names a kernel or a type, and finds it again in another process."""

import contextlib
import functools
import hashlib
import importlib
import inspect
from collections.abc import Callable
from enum import Enum
from typing import Any

import cuda.tile as ct

from ..core.specialization import Family
from ..errors import TilekitError
from ..kernel import TileKernel

_DEEPEST_CLOSURE = 4


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def _captured(function: Callable[..., Any]) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            values.append(cell.cell_contents)
    return values


def _portable(value: Any, depth: int) -> Any:
    """As much of a value as reads the same in every process."""
    if isinstance(value, int | float | str | Enum | ct.DType | None):
        return repr(value)
    if isinstance(value, tuple):
        return [_portable(item, depth) for item in value]
    if inspect.isfunction(value) and depth:
        return [name_of(value), *(_portable(item, depth - 1) for item in _captured(value))]
    return name_of(value if isinstance(value, type) else type(value))


def _closure(family: Family) -> str:
    text = repr(_portable(family.function, _DEEPEST_CLOSURE))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def reference(family: Family) -> dict[str, str]:
    """A kernel that is not found under its name, as a factory's are not, adds what it captured."""
    stored = {"kernel": name_of(family.function)}
    found = inspect.getmodule(family.function)
    for part in family.function.__qualname__.split("."):
        found = getattr(found, part, None)
    is_named = isinstance(found, TileKernel) and found._family is family
    return stored if is_named else stored | {"closure": _closure(family)}


def find_families(name: str, closure: str | None) -> list[Family]:
    """The kernel under that name, or else the living ones that were made from that function."""
    cause = "it is no tile_kernel"
    try:
        if isinstance(found := _imported(name), TileKernel) and closure is None:
            return [found._family]
    except (ImportError, AttributeError) as error:
        cause = str(error)
    if families := [f for f in list(Family.living.values()) if name_of(f.function) == name]:
        return [family for family in families if _closure(family) == closure] or families
    raise TilekitError(
        f"Kernel {name} was not found: {cause}. Define it in a module that can be imported, or"
        " create it before this call."
    )


def find_type(name: str, family: Family) -> Any:
    """A dataclass or an enum. One made inside a function is looked for among the living."""
    with contextlib.suppress(ImportError, AttributeError):
        if isinstance(found := _imported(name), type):
            return found
    classes = [object]
    for cls in classes:
        classes += type.__subclasses__(cls)
    named = [cls for cls in classes if name_of(cls) == name]
    if not named:
        raise TilekitError(f"Type {name} was not found. Define it before this call.")
    own = {id(t) for v in _captured(family.function) for t in (v, type(v))}
    return next((cls for cls in named if id(cls) in own), named[-1])
