"""A call of a user's function on copies of its arguments, and the arrays that come of it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import arrays
from ..arrays import View
from ..arrays.torch_state import is_tensor
from ..backends.cuda import staging
from ..backends.cuda.transfer import to_host
from ..emulation import torch_placement
from ..errors import ArgumentError
from .values import is_float


class Output(NamedTuple):
    values: np.ndarray
    """A copy, on the host."""
    view: View | None = None


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from leaves(item, f"{name}[{position}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


class Call:
    """Each run gets its own arrays, with the layout, alignment and overlap of the caller's."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]) -> None:
        self._given, self._names = (args, kwargs), names
        self.views = [view for _, view in self._views_in(args, kwargs)]
        for view in self.views:
            if not (is_tensor(view.array) or isinstance(view.array, np.ndarray)):
                raise ArgumentError(
                    f"Argument `{view.name}` is a {type(view.array).__name__}. Pass a torch tensor"
                    " or a NumPy array, such as tilekit.to_host gives."
                )
        self.is_on_gpu = any(view.device >= 0 for view in self.views)
        self.differentiated: list[str] = []
        self._upstream: dict[str, Any] = {}

    def run(self, function: Callable[..., Any], dtype: str | None = None) -> dict[str, Output]:
        """What it returns, its arguments afterwards, and their gradients. `dtype` widens floats."""
        args, kwargs = self._copies(dtype)
        own = dict(self._views_in(args, kwargs))
        inputs = {name: own[name].array.requires_grad_() for name in self.differentiated}
        returned = dict(leaves(function(*args, **kwargs), "the result"))
        found = returned | {f"argument `{name}`": view.array for name, view in own.items()}
        found |= self._gradients(returned, inputs) if inputs else {}
        return {name: _output(name, value) for name, value in found.items() if value is not None}

    def _views_in(self, args: Any, kwargs: Any) -> Iterator[tuple[str, View]]:
        names = (*self._names, *(f"args[{i}]" for i in range(len(self._names), len(args))))
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            views = ((path, arrays.describe(path, leaf)) for path, leaf in leaves(value, name))
            yield from ((path, view) for path, view in views if view)

    def _copies(self, dtype: str | None) -> Any:
        plain = [view for view in self.views if not is_tensor(view.array)]
        copies = {id(view.array): own.on_host() for view, own in staging.host_copies(plain).items()}
        for identity, array in copies.items() if dtype else ():
            copies[identity] = array.astype(dtype) if is_float(array.dtype) else array
        storages: dict[Any, Any] = {}
        for tensor in (view.array for view in self.views if is_tensor(view.array)):
            storage = tensor.untyped_storage()
            if (key := (storage.data_ptr(), tensor.dtype)) not in storages:
                length = storage.nbytes() // tensor.element_size()
                whole = tensor.detach().as_strided((length,), (1,), 0)
                is_widened = dtype and tensor.is_floating_point()
                wanted = getattr(sys.modules["torch"], dtype or "") if is_widened else tensor.dtype
                storages[key] = whole.to(wanted, copy=True)
                if not self.is_on_gpu:
                    torch_placement.put_on_gpu(storages[key])
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            copies.setdefault(id(tensor), storages[key].as_strided(*layout).detach())
        return _mapped(lambda value: copies.get(id(value), value), self._given)

    def _gradients(self, returned: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
        """The first run draws the upstream gradients, in values that every float dtype has."""
        torch, outputs, upstream = sys.modules["torch"], [], []
        for name, output in returned.items():
            if is_tensor(output) and output.is_floating_point():
                rng = np.random.default_rng(len(self._upstream))
                drawn = np.round(rng.standard_normal(output.shape) * 16) / 16
                drawn = self._upstream.setdefault(name, np.array(drawn))
                if output.requires_grad and drawn.shape == output.shape:
                    outputs.append(output)
                    upstream.append(torch.from_numpy(drawn).to(output, copy=True))
        found = [None] * len(inputs)
        if outputs:
            found = torch.autograd.grad(outputs, [*inputs.values()], upstream, allow_unused=True)
        return {
            f"the gradient of `{name}`": torch.zeros_like(tensor) if own is None else own
            for (name, tensor), own in zip(inputs.items(), found, strict=True)
        }


def _output(name: str, value: Any) -> Output:
    if isinstance(value, np.ndarray) and min(value.strides, default=0) < 0:
        value = value.copy()
    if isinstance(value, int | float | np.generic):
        return Output(np.asarray(value))
    if (view := arrays.describe(name, value)) is None:
        raise ArgumentError(
            f"{name.capitalize()} is a {type(value).__name__}. Return arrays and numbers, alone or"
            " in tuples, lists and dicts."
        )
    return Output(to_host(view), view)
