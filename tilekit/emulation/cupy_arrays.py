"""NumPy's arrays and functions, with what CuPy's have besides."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from .device import nothing, synchronize


class Device(contextlib.nullcontext[Any]):
    id, use, synchronize = 0, nothing, synchronize

    def __init__(self, device: Any = None) -> None:
        super().__init__(self)

    def __int__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device)

    def __hash__(self) -> int:
        return self.id


def _method(name: str) -> Any:
    """For one whose result NumPy does not wrap."""
    return lambda *args, **kwargs: Function(getattr(np.ndarray, name))(*args, **kwargs)


class ndarray(np.ndarray):
    """As in CuPy, an element or a reduction is an array with no axes."""

    argmax, argmin, dot = _method("argmax"), _method("argmin"), _method("dot")
    nonzero, take, trace = _method("nonzero"), _method("take"), _method("trace")

    def get(self, stream: Any = None, order: Any = "C", out: Any = None, **options: Any) -> Any:
        if out is None:
            return np.array(self, order=order)
        out[...] = self
        return out

    def set(self, arr: Any, stream: Any = None) -> None:
        self[...] = arr

    @property
    def data(self) -> Any:
        return SimpleNamespace(ptr=self.ctypes.data, device=Device(), device_id=0)

    @property
    def device(self) -> Any:
        return Device()

    def __getitem__(self, key: Any) -> Any:
        return on_device(super().__getitem__(key))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(ndarray)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return on_device(func(*_on_host(args), **_on_host(kwargs)))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


def on_device(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, ndarray):
        return np.asarray(value).view(ndarray)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(on_device, value))
    return value


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    return np.asarray(value) if isinstance(value, ndarray) else value


class Function:
    """A function or ufunc of NumPy that gives CuPy's arrays."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return on_device(self.__wrapped__(*_on_host(args), **_on_host(kwargs)))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return Function(found) if callable(found) else found
