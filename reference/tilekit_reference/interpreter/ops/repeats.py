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


def mark_factors(flow: Flow) -> None:
    """Marks the loads that may give a Repeated. A branch could not divide one among its sides."""
    uses = Counter(value for block in flow.blocks for op in block.ops for value in op.operands)
    uses.update(v for block in flow.blocks for edge in block.edges for v in edge.arguments)
    for block in flow.blocks:
        loads = {op for op in block.ops if op.name == "load_view_tko"}
        for product in (op for op in block.ops if op.name == "mmaf"):
            for factor in product.operands[:2]:
                if factor.op and factor.op in loads and uses[factor] == 1:
                    factor.op.attributes["factor"] = True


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
