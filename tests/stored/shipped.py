"""The kernel of the files beside it, which hold release 0.1's formats. Never write them again."""

import cuda.tile as ct

from tilekit import tile_kernel

GAIN = 3


def amplify(tile):
    return tile * GAIN


@tile_kernel
def scale(x, factor):
    ct.store(x, (ct.bid(0),), amplify(ct.load(x, (ct.bid(0),), (16,))) * factor)
