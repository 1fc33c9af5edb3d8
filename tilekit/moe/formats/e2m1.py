"""E2M1, the 4-bit float of MXFP4 and NVFP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with bit 3 the sign."""

from dataclasses import dataclass

import cuda.tile as ct

from .four_bit import FourBit

UNBIAS = 2.0**126
"""A code at the low end of a bfloat16's or a float32's exponent is so many times too small."""


@dataclass(frozen=True)
class E2m1(FourBit):
    largest = 6.0

    def planes_of(self, words: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ...]:
        """As bfloat16. One multiplication moves a nibble both to the sign's place and below."""
        return tuple(
            (words >> shift & mask) * factor & 0x81C081C0
            for shift in ct.static_iter((0, 8))
            for mask, factor in ct.static_iter(((0x000F000F, 0x1040), (0x00F000F0, 0x104)))
        )

    def values_of(self, words: ct.Tile, nibble: int = 0) -> ct.Tile:
        bits = (words & 0xF << 4 * nibble) * (0x10400000 >> 4 * nibble) & 0x81C00000
        return ct.bitcast(bits, ct.float32) * UNBIAS

    def codes_for(self, values: ct.Tile) -> ct.Tile:
        size, codes = abs(values), ct.bitcast(values, ct.uint32) >> 31 << 3
        for below, midpoint in ct.static_iter(enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0))):
            codes += (size >= midpoint if below % 2 else size > midpoint).astype(ct.uint32)
        return codes
