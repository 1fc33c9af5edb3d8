"""The two halves of the blocks in use, by which a layer's two GEMMs overlap.

A GEMM's last tiles leave most of the GPU idle. So the first GEMM is launched once for each half,
and the second one starts on the first half while the other is still being finished:

    the first GEMM, half 0      waits, as any kernel does
    the rounding of its rows    for FP8. It lets the next start at once
    the first GEMM, half 1      runs beside those, and lets the next start when they have ended
    the rounding of its rows
    the second GEMM             waits only in the tiles of half 1
"""

import cuda.tile as ct

from .chaining import let_next_start, wait_for_previous


def most_blocks(blocks: int, half: int) -> int:
    return (blocks + 1 - half) // 2


def span(used: int, half: int) -> tuple[int, int]:
    """Its first block, and its number of blocks."""
    return half * most_blocks(used, 0), most_blocks(used, half)


def follow_previous_if(needs_it: bool) -> None:
    """The last block waits anyway, so that a launch never ends before the one ahead of it."""
    if needs_it | (ct.bid(0) == ct.num_blocks(0) - 1):
        wait_for_previous()
    let_next_start()
