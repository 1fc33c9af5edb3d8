"""What is tuned, with its configurations: which suit a call, and which calls share a choice."""

import dataclasses
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from .. import symbolic
from ..core import identity
from ..core.keys import Options
from ..core.parameters import Binder
from ..errors import ArgumentError
from .configs import Config

Values = dict[str, Any]
Key = Collection[str] | Callable[[Values], Any] | None


class Variant:
    """One configuration."""

    def __init__(self, config: Config, tuned: Values, options: Options) -> None:
        self.config, self.options = config, options
        self.values = dict(config) | tuned
        settings = (*sorted(tuned.items(), key=lambda pair: pair[0]), *options)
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
    """`tuned` names the parameters that the configurations set."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[inspect.Parameter],
        tuned: list[str],
        configs: Sequence[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
    ) -> None:
        self.function, self.tuned, self.key, self.filter = function, tuned, key, filter
        passed = [parameter for parameter in parameters if parameter.name not in tuned]
        self.binder = Binder(function.__name__, passed, tuned)
        if key is not None and not callable(key) and (unknown := set(key) - set(self.binder.names)):
            raise ArgumentError(
                f"`key` names {sorted(unknown)}. Choose from {list(self.binder.names)}."
            )
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        variants = (self._variant(config, defaults) for config in configs)
        self.variants = list({variant.spelled_out: variant for variant in variants}.values())
        labels = Counter(variant.label for variant in self.variants)
        for variant in self.variants:
            variant.label = variant.label if labels[variant.label] == 1 else variant.spelled_out
        self._digests: dict[tuple[Variant, ...], str] = {}

    def _variant(self, config: Config, defaults: Values) -> Variant:
        if missing := [name for name in self.tuned if name not in config and name not in defaults]:
            raise ArgumentError(
                f"{config} leaves out {missing}, which others set. Give it a value."
            )
        tuned = {name: config.get(name, defaults.get(name)) for name in self.tuned}
        return Variant(config, tuned, self._options(config))

    def _options(self, config: Config) -> Options:
        return ()

    def accepts(self, variant: Variant, values: Values) -> bool:
        return self.filter is None or bool(symbolic.call(self.filter, values | variant.values))

    def decides(self, name: str) -> bool:
        """Whether the sizes of an argument, or of a part of one, are in the tuning key."""
        parameter = name.partition("[")[0].partition(".")[0]
        return self.key is None or (not callable(self.key) and parameter in self.key)

    @symbolic.opaque
    def _own_key(self, values: Values) -> str:
        assert callable(self.key)
        return repr(self.key(values))

    def tuning_key(self, values: Values, parts: list[str], variants: list[Variant]) -> TuningKey:
        if (among := tuple(variants)) not in self._digests:
            labels = "\n".join(sorted(variant.label for variant in variants))
            self._digests[among] = hashlib.sha256(labels.encode()).hexdigest()[:12]
        key = ", ".join(parts) + (f"; {self._own_key(values)}" if callable(self.key) else "")
        return TuningKey(self.name, key, self._digests[among])

    @cached_property
    def name(self) -> str:
        function = self.function
        closure = f" {identity.closure_digest(function)}" if function.__closure__ else ""
        return identity.name_of(function) + closure

    @cached_property
    def source(self) -> str:
        """A cached choice is dropped when this changes."""
        return inspect.getsource(self.function)


def bucket(size: int) -> int:
    """Sizes above one power of two and up to the next share a choice."""
    if size < 2:
        return int(size) if size > -2 else -bucket(-size)
    return 1 << int((size - 1).bit_length())


def layout(shape: Iterable[int], is_strided: bool, is_aligned: bool, count: int = 0) -> str:
    """The part of a tuning key for an array, or for a list of `count` arrays."""
    notes = {f" x{bucket(count)}": count, " strided": is_strided, " unaligned": not is_aligned}
    return f"{[*map(bucket, shape)]}{''.join(note for note, holds in notes.items() if holds)}"
