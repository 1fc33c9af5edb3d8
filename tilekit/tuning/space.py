"""A kernel with its configurations: which of them suit a call, and which calls share a choice."""

import dataclasses
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, cast

from .. import symbolic
from ..arrays import View
from ..compiler import frontend
from ..core import identity
from ..core.arguments import Arguments, Scalar
from ..core.keys import ArrayKey, ConstantKey, details
from ..core.parameters import Binder, Parameters
from ..errors import ArgumentError
from ..launching import Kernel
from .configs import Config

Values = dict[str, Any]
Key = Collection[str] | Callable[[Values], Any] | None


class Variant:
    """One configuration, with the kernel that has its compile options."""

    def __init__(self, base: Kernel, config: Config, tuned: Collection[str]) -> None:
        parameters = base.family.parameters
        defaults = {p.name: p.default for p in parameters.binder.passed if p.default is not p.empty}
        options = {name: value for name, value in config.items() if name not in parameters.names}
        if missing := [name for name in tuned if name not in config and name not in defaults]:
            raise ArgumentError(
                f"{config} leaves out {missing}, which others set. Give it a value."
            )
        self.config = config
        self.kernel = Kernel(base.family, base.options_with(**options))
        self.values = dict(config) | {name: config.get(name, defaults.get(name)) for name in tuned}
        set_here = sorted((name, self.values[name]) for name in tuned)
        settings = (*set_here, *self.kernel.options)
        self.label = ", ".join(f"{name}={value!r}" for name, value in settings)
        """Names it in stored choices, so it is the same in every process."""
        self.spelled_out = ", ".join(f"{name}={_spelled_out(value)}" for name, value in settings)


def _spelled_out(value: Any) -> str:
    """Text that tells any two different values apart, which `repr` may not."""
    if isinstance(value, Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value).__qualname__ + _spelled_out(fields)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelled_out, value))})"
    return f"array at {id(value):#x}" if hasattr(value, "__dlpack__") else repr(value)


class TuningKey(NamedTuple):
    """Calls with equal tuning keys share one choice of configuration."""

    kernel: str
    key: str
    space: str
    """A digest of the configurations that the filter left."""


class Space:
    def __init__(
        self,
        kernel: Kernel,
        configs: Sequence[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
    ) -> None:
        self.family, self.key, self.filter = kernel.family, key, filter
        parameters = self.family.parameters
        named = {name for config in configs for name in config}
        if unknown := named - {*parameters.binder.names, *frontend.OPTIONS}:
            raise ArgumentError(
                f"`configs` set {sorted(unknown)}, which {parameters.kernel} does not have. Choose"
                f" from {[*parameters.binder.names, *frontend.OPTIONS]}."
            )
        self.tuned = [name for name in parameters.binder.names if name in named]
        self.binder = Binder(
            parameters.kernel,
            [p for p in parameters.binder.passed if p.name not in named],
            self.tuned,
        )
        if key is not None and not callable(key) and (unknown := set(key) - set(self.binder.names)):
            raise ArgumentError(
                f"`key` names {sorted(unknown)}. Choose from {list(self.binder.names)}."
            )
        variants = (Variant(kernel, config, self.tuned) for config in configs)
        self.variants = list({variant.spelled_out: variant for variant in variants}.values())
        labels = Counter(variant.label for variant in self.variants)
        for variant in self.variants:
            variant.label = variant.label if labels[variant.label] == 1 else variant.spelled_out
        self._digests: dict[tuple[Variant, ...], str] = {}

    def accepts(self, variant: Variant, values: Values) -> bool:
        return self.filter is None or bool(symbolic.call(self.filter, values | variant.values))

    @symbolic.opaque
    def _own_key(self, values: Values) -> str:
        assert callable(self.key)
        return repr(self.key(values))

    def describe(self, values: Values) -> Arguments:
        """The caller's arguments alone."""
        return Arguments(self._untuned, (), (0, 0, 0), tuple(values.values()))

    def tuning_key(
        self, values: Values, arguments: Arguments, variants: list[Variant]
    ) -> TuningKey:
        if (among := tuple(variants)) not in self._digests:
            labels = "\n".join(sorted(variant.label for variant in variants))
            self._digests[among] = hashlib.sha256(labels.encode()).hexdigest()[:12]
        key = _key(arguments, () if callable(self.key) else self.key)
        key += f"; {self._own_key(values)}" if callable(self.key) else ""
        return TuningKey(self.name, key, self._digests[among])

    @cached_property
    def name(self) -> str:
        function = self.family.function
        closure = f" {identity.closure_digest(function)}" if function.__closure__ else ""
        return identity.name_of(function) + closure

    @cached_property
    def source(self) -> str:
        return inspect.getsource(self.family.function)

    @cached_property
    def _untuned(self) -> Parameters:
        return self.family.parameters.only(self.binder.names)


def bucket(size: int) -> int:
    """Sizes above one power of two and up to the next share a choice."""
    if size < 2:
        return int(size) if size > -2 else -bucket(-size)
    return 1 << int((size - 1).bit_length())


def _key(arguments: Arguments, chosen: Collection[str] | None) -> str:
    """Every dtype, and for the chosen parameters (by default all) what else decides speed."""
    parts, values = [], iter(arguments.values)
    for name, leaf in details(arguments.key).leaves:
        counts = chosen is None or name.partition("[")[0].partition(".")[0] in chosen
        if isinstance(leaf, ConstantKey):
            parts += [f"{name}={leaf.value!r}"] * counts
        elif isinstance(value := next(values), Scalar):
            if counts and leaf.dtype != "float32":
                parts.append(f"{name}={bucket(cast(int, value.value))}")
        else:
            assert isinstance(leaf, ArrayKey)
            views = [value] if isinstance(value, View) else value.views
            parts.append(f"{name}={leaf.dtype}{_layout(leaf, views) if counts else ''}")
    return ", ".join(parts)


def _layout(leaf: ArrayKey, views: list[View]) -> str:
    shape = [
        bucket(symbolic.call(max, axis) if leaf.is_list else axis[0])
        for axis in zip(*(view.shape for view in views), strict=True)
    ]
    strides = zip(leaf.strides, leaf.stride_divisors, strict=True)
    is_aligned = leaf.address_divisor > 1 and all(
        known or divisor > 1 for known, divisor in strides
    )
    notes = {
        f" x{bucket(len(views))}": leaf.is_list,
        " strided": bool(shape) and leaf.strides[-1] != 1,
        " unaligned": not is_aligned,
    }
    return f"{shape}{''.join(note for note, holds in notes.items() if holds)}"
