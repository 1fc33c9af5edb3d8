"""Calls into tilekit's own kernel libraries, recorded by what was asked and not by their kernels.

A stored operation is planned again for each target, by the release that loads it.
"""

import dataclasses
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from ..arrays import ArraySpec, View
from ..core.arguments import ALIGNMENT
from ..core.specialization import Specialization
from ..tuning.choices import Choice
from ..tuning.space import TuningKey

Choices = Iterable[tuple[TuningKey, Choice]]


class Spec(NamedTuple):
    """A contiguous argument. A first extent of None follows from the number of tokens."""

    shape: tuple[Any, ...]
    dtype: str
    alignment: int = ALIGNMENT

    @classmethod
    def of(cls, view: View, batched: bool = False) -> "Spec":
        shape = (None, *view.shape[1:]) if batched else view.shape
        return cls(shape, view.dtype, view.itemsize if view.address % ALIGNMENT else ALIGNMENT)

    def array(self, *shape: int) -> ArraySpec:
        return ArraySpec(shape or self.shape, self.dtype, alignment=self.alignment)


class Operation(ABC):
    """A subclass is a frozen dataclass of Specs and JSON's scalars. Its name and fields are stored,
    so they never change, and a new field needs a default."""

    name: ClassVar[str]
    """Begins with the subpackage that defines it."""
    _named: ClassVar[dict[str, type["Operation"]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Operation._named[cls.name] = cls

    @abstractmethod
    def specializations(
        self, architecture: str | None, tokens: range, chosen: Choices | None = None
    ) -> list[Specialization]:
        """What the call needs at these token counts. The choices default to this process's."""


recorded: dict[Operation, set[range]] = {}


def record(operation: Operation, tokens: range) -> None:
    recorded.setdefault(operation, set()).add(tokens)


def encode(operation: Any, tokens: Iterable[range]) -> dict[str, Any]:
    fields = {field.name: getattr(operation, field.name) for field in dataclasses.fields(operation)}
    spans: list[list[int]] = []
    for span in sorted(tokens, key=lambda span: span.start):
        if spans and span.start <= spans[-1][1] + 1:
            spans[-1][1] = max(spans[-1][1], span[-1])
        else:
            spans.append([span.start, span[-1]])
    arguments = {name: v._asdict() if isinstance(v, Spec) else v for name, v in fields.items()}
    return {"operation": operation.name, "arguments": arguments, "tokens": spans}


def decode(row: dict[str, Any]) -> tuple[Operation, list[range]]:
    name = row["operation"]
    importlib.import_module(f"tilekit.{name.partition('.')[0]}")
    arguments = {
        field: Spec(tuple(value["shape"]), value["dtype"], value["alignment"])
        if isinstance(value, dict)
        else value
        for field, value in row["arguments"].items()
    }
    spans = [range(first, last + 1) for first, last in row["tokens"]]
    if not all(span and span.start > 0 for span in spans):
        raise ValueError(f"`tokens` is {row['tokens']}")
    return Operation._named[name](**arguments), spans
