"""Loads, stores and atomics."""

from collections.abc import Callable, Sequence

import numpy as np

from ...ir import Op
from ...ir.elements import E5M2, F16, I1, UNSIGNED, Array, Element, unsigned
from ...ir.kinds import ATOMICS, LOADS, STORES, accessed_tile
from ..floats import narrow
from ..group import PADDINGS, Group
from ..memory.atomics import Update
from ..memory.footprint import Footprint
from ..memory.pointers import Pointers
from ..memory.space import Memory
from ..memory.tiles import Tiles, number
from .repeats import each_tile_once
from .table import Execute, grouped, pure

ADDRESS_ROLES = ("base", "extent", "stride", "index", "term")
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_PADDING_MODES = {
    "zero": 0.0,
    "neg_zero": -0.0,
    "nan": np.nan,
    "pos_inf": np.inf,
    "neg_inf": -np.inf,
}

Locate = Callable[[Memory, Sequence[Array]], Footprint]


def locator(op: Op) -> Locate:
    """The function from an access's operands to the elements that it touches."""
    if view := op.attributes.get("view"):
        count, unchecked = len(op.positions(*ADDRESS_ROLES)), op.attributes["inbounds"]
        return lambda memory, operands: Tiles(memory, view, unchecked, operands[:count])
    shape, terms, masks = accessed_tile(op).shape, op.positions("term"), op.positions("mask")
    return lambda memory, operands: Pointers(
        memory, shape, operands[0], [operands[i] for i in terms], [operands[i] for i in masks]
    )


def _undefined(element: Element, finite: bool = False) -> Array:
    """The bits that an undefined element reads as. No few of them add up to anything plausible."""
    if element is I1:
        return np.array(1, np.uint8)
    if element.format:
        huge = 6e4 if element is F16 else 1e15
        return unsigned(narrow(np.full(1, huge if finite else np.nan), element)).reshape(())
    return np.array(_GOLDEN_RATIO >> 64 - element.bits, UNSIGNED[element.dtype.itemsize])


def _view_padding(op: Op) -> Array | None:
    view, element = op.attributes.get("view"), op.type.element
    if not view or not view.padding:
        return None
    value = np.full(1, _PADDING_MODES[view.padding])
    if element is E5M2:  # a conversion would saturate; its bits are the high half of an f16's
        return (narrow(value, F16) >> 8).astype(np.uint8)[0]
    return unsigned(narrow(value, element) if element.format else value.astype(element.dtype))[0]


@grouped(*LOADS)
def _load(op: Op) -> Execute:
    locate, dtype, padded = locator(op), op.type.element.dtype, op.positions("padding")
    garbage = {name: _undefined(op.type.element, finite=name != "nan") for name in PADDINGS}
    undetermined = garbage | {"zero": np.zeros_like(garbage["nan"])}
    view_padding = _view_padding(op)

    def load(group: Group, *operands: Array) -> Array:
        launch = group.launch
        footprint, undefined = locate(launch.memory, operands), garbage[launch.padding]
        if padded or view_padding is not None:
            padding = unsigned(operands[padded[0]]) if padded else view_padding
            assert padding is not None
            return footprint.read(padding, undefined).view(dtype)
        tile = footprint.read(undetermined[launch.padding], undefined)
        if footprint.may_have_padded and not launch.trail.padded and footprint.mask() is not None:
            launch.trail.padded = op
        return tile.view(dtype)

    return each_tile_once(load) if op.attributes.get("factor") else load


@grouped(*STORES)
def _store(op: Op) -> Execute:
    locate, (value,) = locator(op), op.positions("value")
    nothing = _undefined(accessed_tile(op).element)

    def store(group: Group, *operands: Array) -> None:
        memory = group.launch.memory
        footprint = locate(memory, operands)
        # A loop that keeps storing the same value is as stuck as one that stores nothing.
        before = footprint.read(nothing, nothing) if op.attributes.get("polling") else None
        footprint.write(unsigned(operands[value]))
        changed = before is None or not np.array_equal(before, footprint.read(nothing, nothing))
        memory.version += changed

    return store


@grouped(*ATOMICS)
def _atomic(op: Op) -> Execute:
    locate, tile, inputs = locator(op), accessed_tile(op), op.positions("expected", "value")
    update = Update(op.attributes.get("mode", "cas"), tile.element)
    undefined = _undefined(tile.element)
    # The sanitizer tells from the result whether a compare-and-swap wrote.
    is_unused = op.attributes["unread"] and update.mode != "cas"

    def atomic(group: Group, *operands: Array) -> Array:
        memory, shape = group.launch.memory, (len(group.blocks), *tile.shape)
        is_unread = is_unused and not group.launch.needs_unused_results
        values = [unsigned(operands[position]) for position in inputs]
        # A masked-off compare-and-swap returns what it expected.
        idle = values[0] if update.mode == "cas" else undefined
        found = np.broadcast_to(idle, shape)
        found = found if is_unread else found.copy()
        for touch in locate(memory, operands).checked_touches():
            flat = touch.buffer.flat
            offsets, *selected = touch.select(shape, *values)
            before = flat[offsets] if op.attributes.get("polling") else None
            if is_unread:
                update.apply_unread(flat, offsets, *selected)
            else:
                touch.place(found, update.apply(flat, offsets, *selected))
            memory.version += before is None or not np.array_equal(before, flat[offsets])
        return found.view(tile.element.dtype)

    return atomic


@pure("get_index_space_shape")
def _index_space(op: Op) -> Execute:
    steps, dtype = op.attributes["view"].steps, op.type.element.dtype

    def counts(*extents: Array) -> Array | list[Array]:
        pairs = zip(map(number, extents), steps, strict=True)
        results = [np.array(-(-extent // step), ndmin=1).astype(dtype) for extent, step in pairs]
        return results if len(results) > 1 else results[0]

    return counts
