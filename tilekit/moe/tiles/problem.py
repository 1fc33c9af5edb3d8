"""Problem: all that decides a GEMM's tiles. The tables and the stored keys are both over it."""

from dataclasses import replace
from typing import NamedTuple

from ...ops.plan import HOPPER_MULTIPROCESSORS
from ..common.configs import (
    AFTER_HALVES,
    ALIGNED,
    CONTIGUOUS,
    EVERY_BLOCK,
    ONE_HALF,
    SORTED,
    TALL_BLOCKS,
    TALL_ROWS,
    GemmConfig,
    Tiles,
    power_of_two,
)
from ..formats import Format

Table = dict[str, dict[int, Tiles]]
"""Tiles by a condition and by their rows. The first condition that holds and has the rows wins.

A condition lists traits that the Problem has, or after "not", lacks. Besides its own, it may name
"dense", for a format with no traits; "ragged", for rows that are not aligned; "contiguous", for
rows that came sorted; "tiny k", "very short k", "short k" and "long k"; "one wave", for tiles that
all run at once; and "after halves" and "in pieces", for a layer's second GEMM as `plans/overlap.py`
may launch it.
"""
TINY_K, _VERY_SHORT_K, SHORT_K, LONG_K = 256, 512, 1024, 2048
_SHORT_MATRIX = 2048
"""Quantised experts up to this height stay in L2 anyway, so a block's tiles share its rows."""


class Problem(NamedTuple):
    height: int
    """The rows of an expert's matrix."""
    k: int
    share: str
    rows: int
    """The slots in a block."""
    traits: tuple[str, ...]
    implied: tuple[str, ...]
    """Traits that follow from the other fields, and so are no part of the key."""

    @classmethod
    def of(
        cls, config: GemmConfig, format: Format, blocks: int, keeps_preactivations: bool, out: str
    ) -> "Problem":
        """The activation's function and the biases hardly change the speed, and are left out."""
        height = config.out_columns * config.halves
        traits = {
            "gated": config.is_gated,
            "interleaved": config.is_interleaved,
            "transposed": config.transposed,
            **dict.fromkeys(format.traits, True),
            "gathered": config.routes_per_row > SORTED,
            "scattered": not config.sorted_out,
            "few blocks": _has_few_blocks(config, format, blocks * height),
            "keeps preactivations": keeps_preactivations,
            "output in planes": config.out_in_planes,
            "float32 output": out == "float32" and not config.piece,
        }
        run = config.n * (config.halves if config.is_interleaved else 1)
        is_ragged = config.k % ALIGNED or (config.transposed and run % ALIGNED)
        implied = {
            "ragged": is_ragged,
            "dense": not format.traits,
            "contiguous": config.routes_per_row == CONTIGUOUS,
            "tiny k": config.k <= TINY_K,
            "very short k": config.k <= _VERY_SHORT_K,
            "short k": config.k <= SHORT_K,
            "long k": config.k > LONG_K,
            "in pieces": config.piece,
            "after halves": config.share == AFTER_HALVES,
            "one wave": blocks * height <= 384 * HOPPER_MULTIPROCESSORS,
        }
        own, others = (tuple(filter(flags.get, flags)) for flags in (traits, implied))
        share = EVERY_BLOCK if config.share in (ONE_HALF, AFTER_HALVES) else config.share
        return cls(height, config.k, share, config.rows, own, others)

    @property
    def key(self) -> str:
        """That of its stored tiles."""
        sizes = f"{self.height} x {self.k}, {self.share} blocks of {self.rows}"
        return ", ".join([sizes, *self.traits])

    def meets(self, condition: str) -> bool:
        own = *self.traits, *self.implied
        terms = condition.split(", ")
        return all((term.removeprefix("not ") in own) != term.startswith("not ") for term in terms)

    def look_up(self, table: Table) -> Tiles | None:
        rows = TALL_ROWS if self.share == TALL_BLOCKS else self.rows
        found = (own[rows] for when, own in table.items() if rows in own and self.meets(when))
        return next(map(self.fitted, found), None)

    def fitted(self, tiles: Tiles) -> Tiles:
        """No larger than the matrix needs."""
        is_small = self.height <= _SHORT_MATRIX and not self.meets("dense")
        return replace(
            tiles,
            columns=min(tiles.columns, max(64, power_of_two(self.height))),
            depth=min(tiles.depth, max(32, power_of_two(self.k))),
            group=1 if is_small else tiles.group,
        )


def _has_few_blocks(config: GemmConfig, format: Format, columns: int) -> bool:
    if config.rows == 16:
        each = 128 if format.bits == 4 else 64
        return config.k >= LONG_K and columns <= each * HOPPER_MULTIPROCESSORS
    return config.rows == 64 and columns <= 512 * HOPPER_MULTIPROCESSORS
