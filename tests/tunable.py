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


def sum_splits(x, parts, TILE: ct.Constant[int]):
    total = ct.zeros((TILE,), ct.float32)
    for tile in range(ct.bid(0), ct.cdiv(x.shape[0], TILE), ct.num_blocks(0)):
        total += ct.load(x, (tile,), (TILE,), padding_mode=ct.PaddingMode.ZERO)
    ct.store(parts, (ct.bid(0),), ct.sum(total))


def sum_parts(parts, out, SPLITS: ct.Constant[int]):
    ct.store(out, (0,), ct.sum(ct.load(parts, (0,), (SPLITS,))))


def new_total(*configs, **options):
    """A tuned function of two launches and a workspace, with nothing compiled or chosen yet."""
    first = tilekit.tile_kernel(sum_splits)
    second = tilekit.tile_kernel(sum_parts)

    @tilekit.autotune(configs or Config.product(SPLITS=[1, 8, 256], TILE=[256]), **options)
    def total(x, *, SPLITS, TILE):
        first[SPLITS](x, parts := x.new_empty(SPLITS), TILE)
        second[1](parts, out := x.new_empty(1), SPLITS)
        return out

    total.kernels = first, second
    return total
