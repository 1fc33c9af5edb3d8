"""Tiles that several blocks of a group load alike, as a row or a column of a matmul's grid does."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ...ir.elements import Array
from ...ir.flow import Flow
from ..group import Group
from .table import Execute

_FEWEST_LANES = 8


class Repeated(NamedTuple):
    """Stands for `tiles[which]`, between a load and the one product that uses it."""

    tiles: Array
    which: Array


def mark_factors(flow: Flow) -> bool:
    """Marks the loads that may give a Repeated, and says whether there are any."""
    uses = Counter(value for block in flow.blocks for op in block.ops for value in op.operands)
    uses.update(v for block in flow.blocks for edge in block.edges for v in edge.arguments)
    found = []
    for block in flow.blocks:  # a branch could not divide a Repeated among its sides
        factors = {value for op in block.ops if op.name == "mmaf" for value in op.operands[:2]}
        loads = (op for op in block.ops if op.name == "load_view_tko")
        found += [op for op in loads if op.results[0] in factors and uses[op.results[0]] == 1]
    for load in found:
        load.attributes["factor"] = True
    return bool(found)


def each_tile_once(load: Execute) -> Execute:
    def load_distinct(group: Group, *operands: Array) -> Array | Repeated:
        varying = [i for i, operand in enumerate(operands) if len(operand) > 1]
        if len(varying) != 1 or len(group.blocks) < _FEWEST_LANES or operands[varying[0]].ndim > 1:
            return load(group, *operands)
        distinct, which = np.unique(operands[at := varying[0]], return_inverse=True)
        if 2 * len(distinct) > len(which):
            return load(group, *operands)
        tiles = load(group, *operands[:at], distinct, *operands[at + 1 :])
        return Repeated(tiles, which) if len(tiles) > 1 else tiles

    return load_distinct
