"""Which operations this process has run or warmed, and their form in a manifest."""

import dataclasses
import importlib
from collections.abc import Iterable
from typing import Any, get_args, get_type_hints

from ..warmup.demand import joined
from .operation import BY_NAME, Operation, recorded


def widen(operation: Operation, span: list[int], tokens: int) -> None:
    """Stretches the span that one trace has served, which takes no more memory."""
    before = range(span[0], span[1] + 1)
    span[:] = min(span[0], tokens), max(span[1], tokens)
    operation.note_use(range(span[0], span[1] + 1))
    if len(before) > 1:
        recorded[operation].discard(before)


def encode(operation: Any, tokens: Iterable[range]) -> dict[str, Any]:
    spans = [[span.start, span[-1]] for span in joined(tokens)]
    arguments = dataclasses.asdict(operation)
    return {"operation": operation.name, "arguments": arguments, "tokens": spans}


def decode(row: dict[str, Any]) -> tuple[Operation, list[range]]:
    name = row["operation"]
    importlib.import_module(f"tilekit.{name.partition('.')[0]}")
    spans = [range(first, last + 1) for first, last in row["tokens"]]
    if not all(span and span.start > 0 for span in spans):
        raise ValueError(f"`tokens` is {row['tokens']}")
    return _decoded(BY_NAME[name], {**row["arguments"]}), spans


def _decoded(annotation: Any, stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return tuple(_decoded(annotation, item) for item in stored)
    if not isinstance(stored, dict):
        return stored
    cls: Any = next(filter(dataclasses.is_dataclass, (annotation, *get_args(annotation))))
    annotations = get_type_hints(cls)
    return cls(**{name: _decoded(annotations[name], value) for name, value in stored.items()})
