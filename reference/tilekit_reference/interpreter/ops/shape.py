"""Ops that make tiles, or move elements without changing them."""

import numpy as np

from ...ir import Op, Tile
from ...ir.elements import I1, TF32, Array
from .casts import from_bits
from .table import Execute, expand, pure


@pure("constant")
def _constant(op: Op) -> Execute:
    tile, data = op.type, np.frombuffer(op.attributes["data"], np.uint8)
    if tile.element is I1:
        splat = tile.size == 1 or data.tolist() in ([0x00], [0xFF])
        bits = data if splat else np.unpackbits(data, count=tile.size, bitorder="little")
    else:
        width = 3 if tile.element is TF32 else tile.element.dtype.itemsize
        bits = np.zeros((len(data) // width, 8), np.uint8)
        bits[:, :width] = data.reshape(-1, width)
        bits = bits.view("<u8")
    shape = tile.shape if bits.size > 1 else (1,) * len(tile.shape)
    value = from_bits(bits, tile.element).reshape(1, *shape)
    return lambda: value


@pure("iota")
def _iota(op: Op) -> Execute:
    return lambda: np.arange(op.type.size).astype(op.type.element.dtype)[None]


@pure("broadcast")
def _broadcast(op: Op) -> Execute:
    return lambda tile: tile


@pure("reshape")
def _reshape(op: Op) -> Execute:
    before, after = op.operands[0].type.shape, op.type.shape
    if [size for size in before if size > 1] == [size for size in after if size > 1]:
        # Only unit axes come and go, so broadcasts can stay implicit.
        drop = (slice(None), *(slice(None) if size > 1 else 0 for size in before))
        insert = (slice(None), *(slice(None) if size > 1 else None for size in after))
        return lambda tile: tile[drop][insert]
    return lambda tile: expand(tile, before).reshape(len(tile), *after)


@pure("permute")
def _permute(op: Op) -> Execute:
    axes = (0, *(axis + 1 for axis in op.attributes["permutation"]))
    return lambda tile: tile.transpose(axes)


@pure("cat")
def _cat(op: Op) -> Execute:
    axis, shapes = op.attributes["axis"] + 1, [operand.type.shape for operand in op.operands]

    def cat(*tiles: Array) -> Array:
        batch = max(map(len, tiles))
        parts = zip(tiles, shapes, strict=True)
        return np.concatenate([np.broadcast_to(t, (batch, *shape)) for t, shape in parts], axis)

    return cat


def part_counts(whole: Tile, part: Tile) -> list[int]:
    return [size // step for size, step in zip(whole.shape, part.shape, strict=True)]


def _split(tile: Array, batch: int, counts: list[int], part: Tile) -> Array:
    """Axes (batch, part number, offset in part, part number, offset in part, ...)."""
    pairs = list(zip(counts, part.shape, strict=True))
    whole = np.broadcast_to(tile, (batch, *(count * size for count, size in pairs)))
    return whole.reshape(batch, *(length for pair in pairs for length in pair))


def _pick(batch: int, indices: tuple[Array, ...], counts: list[int]) -> tuple[Array | slice, ...]:
    picks: list[Array | slice] = [np.arange(batch)]
    for index, count in zip(indices, counts, strict=True):
        picks += [index.astype(np.int64) % count, slice(None)]
    return tuple(picks)


@pure("extract")
def _extract(op: Op) -> Execute:
    counts = part_counts(op.operands[0].type, op.type)

    def extract(tile: Array, *indices: Array) -> Array:
        batch = max(map(len, (tile, *indices)))
        return _split(tile, batch, counts, op.type)[_pick(batch, indices, counts)]

    return extract


@pure("insert")
def _insert(op: Op) -> Execute:
    part_type = op.operands[0].type
    counts = part_counts(op.type, part_type)

    def insert(part: Array, tile: Array, *indices: Array) -> Array:
        batch = max(map(len, (part, tile, *indices)))
        result = _split(tile, batch, counts, part_type).copy()
        result[_pick(batch, indices, counts)] = part
        return result.reshape(batch, *op.type.shape)

    return insert
