"""Recognises the body that cuTile writes for argmax and argmin, which NumPy has too."""

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from ...ir import Op, Value
from ...ir.elements import Array
from ..floats import quieted, widen
from .integer import read
from .table import expand

_FINDERS: dict[str, Callable[..., Array]] = {"gt": np.argmax, "lt": np.argmin}
_BEST_NUMBER = {"gt": np.fmax, "lt": np.fmin}
_IS_EARLIER = ("lt", 2, 3)


def _meaning(op: Op, nans: Set[int] = frozenset()) -> list[Any]:
    """What the body yields, as terms over its arguments' positions, if just `nans` are NaN."""
    body = op.regions[0]
    terms: dict[Value, Any] = {value: position for position, value in enumerate(body.arguments)}
    for step in body.ops[:-1]:
        operands = [terms.get(value, "outer") for value in step.operands]
        name = step.attributes.get("predicate") if step.name in ("cmpf", "cmpi") else step.name
        term: Any = (name, *operands)
        if step.name == "cmpf" and nans & set(operands):
            term = "false" if step.attributes["ordered"] else "true"
        elif name in ("eq", "ne") and operands[0] == operands[1]:
            term = "true" if name == "eq" else "false"
        elif name in ("andi", "ori") and {"true", "false"} & set(operands):
            absorbing, neutral = ("false", "true") if name == "andi" else ("true", "false")
            term = absorbing if absorbing in operands else operands[operands[0] == neutral]
        terms[step.results[0]] = term
    return [terms.get(value) for value in body.ops[-1].operands]


def _left_wins_if(condition: Any) -> list[Any]:
    return [("select", condition, 0, 1), ("select", condition, 2, 3)]


def _expected(predicate: str) -> list[Any]:
    return _left_wins_if(("ori", (predicate, 0, 1), ("andi", ("eq", 0, 1), _IS_EARLIER)))


def _treats_nan(op: Op, wins: bool) -> bool:
    """Whether a NaN always wins over a number, or always loses, and the first of two NaNs wins."""
    conditions = ("true", "false", _IS_EARLIER) if wins else ("false", "true", _IS_EARLIER)
    return [_meaning(op, nans) for nans in ({0}, {1}, {0, 1})] == [*map(_left_wins_if, conditions)]


def shortcut(op: Op) -> Callable[[Array, Array], list[Array] | None] | None:
    """For such a body, a function that gives the results, or None where it cannot."""
    if len(op.operands) != 2:
        return None
    meaning = _meaning(op)
    if not (predicate := next((p for p in _FINDERS if meaning == _expected(p)), None)):
        return None
    find = _FINDERS[predicate]
    axis, type, body = op.attributes["axis"] + 1, op.operands[0].type, op.regions[0]
    first = next(step for step in body.ops if step.attributes.get("predicate") == predicate)
    signed, length = first.attributes.get("signed", True), type.shape[axis - 1]
    nan_wins, nan_loses = _treats_nan(op, wins=True), _treats_nan(op, wins=False)

    def run(tile: Array, indices: Array) -> list[Array] | None:
        if not (
            indices.size == indices.shape[axis] == length
            and (indices.ravel() == np.arange(length)).all()
        ):
            return None
        tile = expand(tile, type.shape)
        numbers = widen(tile, type.element) if type.element.format else read(tile, signed)
        where = find(numbers, axis, keepdims=True)
        # NumPy finds the first NaN, if there is one.
        if not nan_wins and np.isnan(np.take_along_axis(numbers, where, axis)).any():
            if not nan_loses:
                return None
            extreme = _BEST_NUMBER[predicate].reduce(quieted(numbers), axis, keepdims=True)
            where = (numbers == extreme).argmax(axis, keepdims=True)
        best = np.take_along_axis(tile, where, axis)
        return [best.squeeze(axis), where.squeeze(axis).astype(indices.dtype)]

    return run
