"""Kernels for the tuning tests."""

import cuda.tile as ct

import tilekit
from tilekit import Config


def bump_body(x, step, TILE: ct.Constant[int], WRONG: ct.Constant[int] = 0):
    ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (TILE,)) + step + WRONG)


def grid(args):
    return ct.cdiv(len(args["x"]), args["TILE"])


def new_bump(*configs, **options):
    """With nothing compiled or chosen yet."""
    configs = [Config(TILE=c) if isinstance(c, int) else c for c in configs or (16, 64, 1024)]
    return tilekit.autotune(configs, **options)(tilekit.tile_kernel(bump_body))
