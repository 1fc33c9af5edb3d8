"""Recognises the body that cuTile writes for argmax and argmin, which NumPy has too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import Op, Value
from ...ir.elements import Array
from ..floats import widen
from .integer import read
from .table import expand

_FINDERS: dict[str, Callable[..., Array]] = {"gt": np.argmax, "lt": np.argmin}


def _meaning(op: Op) -> list[Any]:
    """What the body yields, as terms over its arguments' positions, if no value is NaN."""
    body = op.regions[0]
    terms: dict[Value, Any] = {value: position for position, value in enumerate(body.arguments)}
    for step in body.ops[:-1]:
        operands = [terms.get(value, "outer") for value in step.operands]
        name = step.attributes.get("predicate") if step.name in ("cmpf", "cmpi") else step.name
        term: Any = (name, *operands)
        if name in ("eq", "ne") and operands[0] == operands[1]:
            term = "true" if name == "eq" else "false"
        elif name in ("andi", "ori") and {"true", "false"} & set(operands):
            absorbing, neutral = ("false", "true") if name == "andi" else ("true", "false")
            term = absorbing if absorbing in operands else operands[operands[0] == neutral]
        terms[step.results[0]] = term
    return [terms.get(value) for value in body.ops[-1].operands]


def _expected(predicate: str) -> list[Any]:
    wins = ("ori", (predicate, 0, 1), ("andi", ("eq", 0, 1), ("lt", 2, 3)))
    return [("select", wins, 0, 1), ("select", wins, 2, 3)]


def shortcut(
    op: Op, by_body: Callable[[Sequence[Array]], Sequence[Array]]
) -> Callable[[Array, Array], list[Array] | None] | None:
    """For such a body, a function that gives the results, or None where it cannot.

    `by_body` reduces rows of values and of indices, the slow way.
    """
    if len(op.operands) != 2:
        return None
    meaning = _meaning(op)
    if not (predicate := next((p for p in _FINDERS if meaning == _expected(p)), None)):
        return None
    find = _FINDERS[predicate]
    axis, type, body = op.attributes["axis"] + 1, op.operands[0].type, op.regions[0]
    first = next(step for step in body.ops if step.attributes.get("predicate") == predicate)
    signed, length = first.attributes.get("signed", True), type.shape[axis - 1]

    def run(tile: Array, indices: Array) -> list[Array] | None:
        if not (
            indices.size == indices.shape[axis] == length
            and (indices.ravel() == np.arange(length)).all()
        ):
            return None
        tile = expand(tile, type.shape)
        numbers = widen(tile, type.element) if type.element.format else read(tile, signed)
        where = find(numbers, axis, keepdims=True)
        best = np.take_along_axis(tile, where, axis).squeeze(axis)
        where = where.squeeze(axis).astype(indices.dtype)
        # NumPy finds a NaN first, if there is one.
        if type.element.format and (has_nan := np.isnan(widen(best, type.element))).any():
            rows = np.moveaxis(tile, axis, -1)[has_nan]
            positions = np.broadcast_to(indices.ravel(), rows.shape)
            best[has_nan], where[has_nan] = by_body([rows, positions])
        return [best, where]

    return run
