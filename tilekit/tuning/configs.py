"""Config: one point of a search space."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import ArgumentError


class Config(Mapping[str, Any]):
    """Values for some parameters, and a kernel's compile options, by name."""

    def __init__(self, /, **values: Any) -> None:
        self._values = {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}

    @classmethod
    def product(cls, /, **choices: Iterable[Any]) -> list["Config"]:
        """Every combination of the choices. The last name varies fastest."""
        for name, values in choices.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise ArgumentError(f"`{name}` is {values!r}. Pass a list of choices.")
        combinations = itertools.product(*choices.values())
        return [cls(**dict(zip(choices, values, strict=True))) for values in combinations]

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.items())})"


def checked_configs(configs: Any) -> list[Config]:
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError(f"`configs` is {configs!r}. Pass a list of one or more tilekit.Config.")
    return [Config(**config) for config in listed]
