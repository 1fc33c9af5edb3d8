"""Index arithmetic that the kernels share."""

from typing import TypeAlias

import cuda.tile as ct

Int: TypeAlias = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


def indices(start: int, size: int) -> ct.Tile:
    return start + ct.arange(size, dtype=ct.int32)


def divided(count: int, size: int) -> tuple[int, int]:
    """`divmod` of numbers that are not negative. A signed one takes twice the instructions."""
    quotient = ct.astype(ct.astype(count, ct.uint32) // ct.astype(size, ct.uint32), ct.int32)
    return quotient, count - quotient * size


def hidden_zero() -> int:
    """tileiras cannot tell that it is 0, so it draws no conclusions from what this is added to."""
    return ct.bid(0) >> 31


def row_group() -> int:
    """Which rows this block has, in a grid from `tall_grid`. It may be past the last."""
    return ct.bid(2) * ct.num_blocks(1) + ct.bid(1)


def segments(
    rows: ct.Tile, live: ct.Tile, tile: int, width: int, row_length: int
) -> tuple[ct.Tile, ct.Tile]:
    """Offsets and mask of one tile of columns in each of the rows.

    With a constant `row_length` the compiler sees that the rows are aligned. It then copies them
    16 bytes at a time and pipelines the gather, which is otherwise several times slower.
    """
    columns, live = indices(tile * width, width)[None, :], live[:, None]
    mask = live if row_length % width == 0 else live & (columns < row_length)
    return (rows * row_length)[:, None] + columns, mask


def load_rows(
    array: ct.Array, rows: ct.Tile, live: ct.Tile, tile: int, width: int, row_length: int
) -> ct.Tile:
    """Rows that are not live read as zeros. A workspace may have over 2^31 elements."""
    offsets, mask = segments(rows.astype(ct.int64), live, tile, width, row_length)
    return array.get_raw_memory().load_offset(offsets, mask=mask)


def store_rows(
    array: ct.Array, rows: ct.Tile, live: ct.Tile, tile: int, values: ct.Tile, row_length: int
) -> None:
    offsets, mask = segments(rows.astype(ct.int64), live, tile, values.shape[1], row_length)
    array.get_raw_memory().store_offset(offsets, values.astype(array.dtype), mask=mask)


def load_floats(array: ct.Array, offsets: ct.Tile, mask: ct.Tile | None) -> ct.Tile:
    return array.get_raw_memory().load_offset(offsets, mask=mask).astype(ct.float32)


def joined(tiles: tuple[ct.Tile, ...]) -> ct.Tile:
    """Along the last axis. `ct.cat` takes only two."""
    if len(tiles) == 1:
        return tiles[0]
    return ct.cat((joined(tiles[: len(tiles) // 2]), joined(tiles[len(tiles) // 2 :])), -1)


def viewed(tile: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """The same bytes as another dtype, for which the last axis grows or shrinks."""
    return ct.unpack_from_bytes(ct.pack_to_bytes(tile), dtype).reshape((*tile.shape[:-1], -1))
