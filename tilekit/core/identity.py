"""Names for functions and types that read the same in every process."""

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Callable
from enum import Enum
from typing import Any

import cuda.tile as ct

_DEEPEST_CLOSURE = 4


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def captured(function: Callable[..., Any]) -> list[Any]:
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
        return [name_of(value), *(_portable(item, depth - 1) for item in captured(value))]
    return name_of(value if isinstance(value, type) else type(value))


def closure_digest(function: Callable[..., Any]) -> str:
    text = repr(_portable(function, _DEEPEST_CLOSURE))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def under_its_name(function: Callable[..., Any]) -> Any:
    """What the function's module holds under its name, such as the kernel made from it."""
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found
