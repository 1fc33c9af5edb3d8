"""Reductions and scans. A body runs on whole arrays; the common bodies become one ufunc."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import Op
from ...ir.elements import F32, F64, I1, Array, unsigned
from ..floats import quieted
from . import arg_reduce
from .floating import extremum
from .integer import UFUNCS
from .table import PURE, Execute, expand, pure

Tiles = Sequence[Array]
Combine = Callable[[Tiles, Tiles], Tiles]
_COMMUTATIVE = {
    "addf": np.add,
    "mulf": np.multiply,
    **{name: UFUNCS[name] for name in ("addi", "muli", "andi", "ori", "xori", "maxi", "mini")},
}


def _as_ufunc(op: Op) -> np.ufunc | None:
    body, element = op.regions[0], op.type.element
    if len(op.results) > 1 or len(body.ops) != 2:
        return None
    step, finish = body.ops
    plain = (
        set(step.operands) == set(body.arguments)
        and finish.operands == step.results
        and step.attributes.get("rounding", "even") == "even"
        and step.attributes.get("signed", True)
        and not step.attributes.get("ftz")
        and (element in (F32, F64) if element.format else element is not I1)
    )
    if plain and step.name in ("maxf", "minf"):
        return extremum(step)
    return _COMMUTATIVE.get(step.name) if plain else None


def _combiner(op: Op) -> Callable[[Tiles], Combine]:
    """Given the outer values that the body reads, the function that applies it elementwise."""
    body = op.regions[0]
    steps = [(PURE[step.name](step), step.operands, step.results[0]) for step in body.ops[:-1]]

    def bind(captured: Tiles) -> Combine:
        def combine(left: Tiles, right: Tiles) -> Tiles:
            # Every element becomes an entry of the batch axis, so scalar ops apply as they are.
            shape = left[0].shape
            interleaved = (tile.ravel() for pair in zip(left, right, strict=True) for tile in pair)
            values = dict(zip(body.arguments, interleaved, strict=True))
            for value, tile in zip(op.named("captured"), captured, strict=True):
                values[value] = tile if len(tile) == 1 else tile.repeat(left[0][0].size, axis=0)
            for execute, operands, result in steps:
                values[result] = execute(*[values[operand] for operand in operands])
            results = (values[value] for value in body.ops[-1].operands)
            return [np.broadcast_to(tile, left[0].size).reshape(shape) for tile in results]

        return combine

    return bind


def _tree(tiles: Tiles, combine: Combine) -> Tiles:
    """Combines neighbours, so that a body need not be commutative."""
    while tiles[0].shape[-1] > 1:
        tiles = combine([tile[..., 0::2] for tile in tiles], [tile[..., 1::2] for tile in tiles])
    return [tile[..., 0] for tile in tiles]


def _prefixes(tiles: Tiles, combine: Combine) -> Tiles:
    reach = 1
    while reach < tiles[0].shape[-1]:
        tails = combine([t[..., :-reach] for t in tiles], [t[..., reach:] for t in tiles])
        pairs = zip(tiles, tails, strict=True)
        tiles = [np.concatenate([tile[..., :reach], tail], -1) for tile, tail in pairs]
        reach *= 2
    return tiles


def _along_last_axis(op: Op, algorithm: Callable[[Tiles, Combine], Tiles]) -> Execute:
    bind, count = _combiner(op), len(op.results)
    axis, shape = op.attributes["axis"] + 1, op.operands[0].type.shape

    def run(*operands: Array) -> Tiles:
        full = (max(map(len, operands)), *shape)
        tiles = [np.moveaxis(np.broadcast_to(tile, full), axis, -1) for tile in operands[:count]]
        return algorithm(tiles, bind(operands[count:]))

    return run


@pure("reduce")
def _reduce(op: Op) -> Execute:
    general, ufunc = _along_last_axis(op, _tree), _as_ufunc(op)
    if find := arg_reduce.shortcut(op):
        return lambda tile, indices: find(tile, indices) or general(tile, indices)
    if ufunc is None:
        return general if len(op.results) > 1 else lambda *operands: general(*operands)[0]
    name = op.regions[0].ops[0].name
    if name in ("maxf", "minf"):
        return _float_extremum(op, ufunc, general)
    axis, shape = op.attributes["axis"] + 1, op.operands[0].type.shape
    # NumPy would start a sum from +0, and lose a sum of -0.
    start: dict[str, Any] = {"initial": -0.0} if name == "addf" else {}
    return lambda tile: ufunc.reduce(expand(tile, shape), axis, tile.dtype, **start)


def _float_extremum(op: Op, ufunc: np.ufunc, general: Execute) -> Execute:
    axis, shape = op.attributes["axis"] + 1, op.operands[0].type.shape
    # This runs first, since its result shows whether the tile holds a NaN.
    propagating = np.maximum if op.regions[0].ops[0].name == "maxf" else np.minimum

    def reduce(tile: Array) -> Array:
        result = propagating.reduce(expand(tile, shape), axis)
        if np.isnan(result).any():
            result = ufunc.reduce(expand(quieted(tile), shape), axis)
        if not result.all() and _has_negative_zero(tile):
            return general(tile)[0]  # NumPy does not order the two zeros
        return result

    return reduce


def _has_negative_zero(tile: Array) -> bool:
    return bool((unsigned(tile) == 1 << 8 * tile.itemsize - 1).any())


@pure("scan")
def _scan(op: Op) -> Execute:
    general, ufunc = _along_last_axis(op, _prefixes), _as_ufunc(op)
    axis, shape, count = op.attributes["axis"] + 1, op.operands[0].type.shape, len(op.results)
    order = (*[slice(None)] * axis, slice(None, None, -1 if op.attributes["reverse"] else 1))
    exact_ufunc = ufunc if op.regions[0].ops[0].name in _COMMUTATIVE else None

    def scan(*operands: Array) -> Array | Tiles:
        tiles = [tile[order] for tile in operands[:count]]
        if exact_ufunc:
            return exact_ufunc.accumulate(expand(tiles[0], shape), axis, tiles[0].dtype)[order]
        results = [np.moveaxis(t, -1, axis)[order] for t in general(*tiles, *operands[count:])]
        return results if count > 1 else results[0]

    return scan
