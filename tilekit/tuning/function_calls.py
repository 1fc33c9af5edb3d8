"""A function's space of configurations, and one call of it."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cached_property, partial
from typing import Any

import cuda.tile as ct

from .. import arrays, symbolic
from ..arrays import ALIGNMENT, NOWHERE, View, any_bits, dtypes
from ..core.backend import Launch
from ..errors import ArgumentError
from ..kernel import TileKernel
from ..launching import Passed
from . import rehearsal
from .calls import TunedCall
from .configs import Config
from .space import Key, Space, Values, Variant, bucket, layout

_CONSTANT = (bool, str, Enum, type(None), ct.DType)


class FunctionSpace(Space):
    def __init__(
        self,
        function: Callable[..., Any],
        configs: Sequence[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
    ) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        tuned = list({name: None for config in configs for name in config})
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not takes_any and (unknown := set(tuned) - set(names)):
            raise ArgumentError(
                f"`configs` set {sorted(unknown)}, which {function.__name__} does not take by"
                f" keyword. Choose from {names}, or add parameters for them. If"
                f" {function.__name__} is a kernel, put @tile_kernel below @autotune."
            )
        super().__init__(function, parameters, tuned, configs, key, filter)
        self.invoke = _invoker(function, parameters, tuned)
        """Takes a variant's values and the Passed."""
        self.device_of_launches: int | None = None
        """For a function that is passed no arrays."""

    def reachable(self) -> list[Any]:
        """The function, and the kernels that it names, itself or through helpers of its module."""
        found = [inspect.unwrap(self.function)]
        for function in found:
            with contextlib.suppress(TypeError, ValueError):  # a kernel, or an unassigned variable
                variables = inspect.getclosurevars(function)
                for _, value in sorted({**variables.globals, **variables.nonlocals}.items()):
                    is_near = inspect.isfunction(value) and value.__module__ == function.__module__
                    if (is_near or isinstance(value, TileKernel)) and value not in found:
                        found.append(value)
        return found

    @cached_property
    def source(self) -> str:
        texts = []
        for own in self.reachable():
            with contextlib.suppress(OSError):  # unlike a kernel, a function needs no source
                texts.append(inspect.getsource(own))
        return "\n".join(texts)


def _invoker(
    function: Callable[..., Any], parameters: list[inspect.Parameter], tuned: list[str]
) -> Callable[[Values, Passed], Any]:
    """The parameters after a tuned one must go by keyword too."""
    arguments, is_by_keyword = list[str](), False
    for parameter in parameters:
        value = f"passed[{len(arguments)}]"
        if parameter.name in tuned:
            is_by_keyword = True
        elif parameter.kind is parameter.VAR_KEYWORD:
            arguments.append(f"**{value}")
        elif parameter.kind is parameter.VAR_POSITIONAL:
            if is_by_keyword:
                raise ArgumentError(
                    f"`configs` set a parameter before *{parameter.name} of {function.__name__}."
                    " Make it keyword-only."
                )
            arguments.append(f"*{value}")
        else:
            is_by_keyword |= parameter.kind is parameter.KEYWORD_ONLY
            arguments.append(f"{parameter.name}={value}" if is_by_keyword else value)
    source = f"lambda values, passed: function({', '.join([*arguments, '**values'])})"
    return eval(source, {"function": function})


def leaves(name: str, value: Any, in_outline: bool = False) -> Iterator[tuple[str, Any]]:
    """The parts of an argument or of a result, with a View for each array that tilekit can read."""
    parts: Any = None
    if isinstance(value, tuple | list):
        parts = [(f"{name}[{position}]", item) for position, item in enumerate(value)]
    elif isinstance(value, dict):
        keys = symbolic.concrete(symbolic.call(tuple, value))
        parts = [(f"{name}[{key!r}]", value[key]) for key in keys]
    elif not isinstance(value, (*_CONSTANT, int, float, type)):
        with contextlib.suppress(ArgumentError):  # the function need not give it to a kernel
            value = arrays.describe(name, value, in_outline) or value
        if dataclasses.is_dataclass(value) and not isinstance(value, View):
            parts = [
                (f"{name}.{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)
            ]
    if parts is None:
        yield name, value
    for path, part in parts or ():
        yield from leaves(path, part, in_outline)


def arrays_in(values: Values) -> list[View]:
    """Those that have data, in full."""
    found = (leaf for pair in values.items() for _, leaf in leaves(*pair))
    return [view for view in found if isinstance(view, View) and view.device != NOWHERE]


class FunctionCall(TunedCall):
    space: FunctionSpace

    @cached_property
    def _leaves(self) -> list[tuple[str, Any]]:
        return [leaf for pair in self.values.items() for leaf in leaves(*pair, in_outline=True)]

    @cached_property
    def views(self) -> list[View]:
        return [leaf for _, leaf in self._leaves if isinstance(leaf, View)]

    @property
    def device(self) -> int:
        if self.views:  # lengths on the host may go with data on a GPU
            return max(view.device for view in self.views)
        if self.space.device_of_launches is None:
            for launch in self.launches(self.suitable()[0])[:1]:
                if (device := launch.arguments.device) != NOWHERE:
                    self.space.device_of_launches = device
        return NOWHERE if (found := self.space.device_of_launches) is None else found

    def scalars(self) -> list[Any]:
        return [leaf for _, leaf in self._leaves if isinstance(leaf, int | float)]

    def key_parts(self) -> list[str]:
        parts = []
        for name, leaf in self._leaves:
            counts = self.space.decides(name)
            if isinstance(leaf, View):
                parts.append(f"{name}={leaf.dtype}{_layout(leaf) if counts else ''}")
            elif counts and isinstance(leaf, _CONSTANT):
                parts.append(f"{name}={leaf!r}")
            elif counts and isinstance(leaf, numbers.Integral):
                parts.append(f"{name}={bucket(leaf if isinstance(leaf, int) else int(leaf))}")
            elif "dtype" in leaf.__class__.__name__.lower() or isinstance(leaf, type):
                parts.append(f"{name}={dtypes.name_of(leaf)}")
        return parts

    def run(self, variant: Variant) -> Any:
        return self.space.invoke(variant.values, self.passed)

    def launches(self, variant: Variant) -> list[Launch]:
        """As many as it comes to without their results."""
        device = max((view.device for view in self.views), default=NOWHERE)
        is_captured = device >= 0 and self.is_captured(device)
        run = partial(self.run, variant)
        return rehearsal.launches_of(run, arrays_in(self.values), is_captured)

    def has_nothing_to_do(self, variant: Variant) -> bool:
        return any(0 in view.shape for view in self.views) and not self.launches(variant)


def _layout(view: View) -> str:
    is_strided = bool(view.shape) and view.strides[-1] != 1
    is_ragged = any_bits(view.strides[:-1]) * view.itemsize % ALIGNMENT
    return layout(view.shape, is_strided, view.is_aligned and not is_ragged)
