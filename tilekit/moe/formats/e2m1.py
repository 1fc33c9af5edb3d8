"""E2M1, the 4-bit float of MXFP4 and NVFP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with bit 3 the sign."""

from dataclasses import dataclass

import cuda.tile as ct

from .four_bit import FourBit
from .loading import GemmTile

UNBIAS = 2.0**126
"""A code at the low end of a bfloat16's or a float32's exponent is so many times too small."""
_CODE, _MAGNITUDES = 0x81C081C0, 0x01DC01DC
"""In a pair of bfloat16s: the bits of a code, and those of its magnitude and of the one below."""


@dataclass(frozen=True)
class E2m1(FourBit):
    largest = 6.0

    def planes_of(self, at: GemmTile, words: ct.Tile) -> tuple[ct.Tile, ...]:
        """As bfloat16. One selection of bits parts two nibbles' magnitudes from their signs."""
        # The last term is 0. Of a constant mask, the compiler would make one selection per plane.
        mask = ct.astype(_MAGNITUDES + (at.expert >> 30), ct.uint32)
        selections = tuple(
            signs ^ (signs ^ magnitudes) & mask
            for signs, magnitudes in ct.static_iter(((words << 8, words << 2), (words, words >> 6)))
        )
        return tuple(
            both << shift & _CODE
            for both in ct.static_iter(selections)
            for shift in ct.static_iter((4, 0))
        )

    def values_of(self, words: ct.Tile, nibble: int = 0) -> ct.Tile:
        bits = (words & 0xF << 4 * nibble) * (0x10400000 >> 4 * nibble) & 0x81C00000
        return ct.bitcast(bits, ct.float32) * UNBIAS

    def codes_for(self, values: ct.Tile) -> ct.Tile:
        size, codes = abs(values), ct.bitcast(values, ct.uint32) >> 31 << 3
        for below, midpoint in ct.static_iter(enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0))):
            codes += (size >= midpoint if below % 2 else size > midpoint).astype(ct.uint32)
        return codes
