"""Release sequences: which releases an acquire of an element synchronises with.

A release begins a sequence on its element. Atomic updates by any block continue it, and so does an
atomic store by the block that released last. Any other store ends it.
"""

import numpy as np

from ..ir import Op
from ..ir.elements import Array
from ..ir.kinds import LOADS, STORES
from .ordering import Ordering
from .shadow import Shadow


def is_atomic(op: Op) -> bool:
    # An atomic of block scope gives other blocks no guarantee.
    return op.attributes["order"] != "weak" and op.attributes.get("scope") != "block"


def acquires(op: Op) -> bool:
    return is_atomic(op) and op.attributes["order"] in ("acquire", "acq_rel")


def releases(op: Op) -> bool:
    return is_atomic(op) and op.attributes["order"] in ("release", "acq_rel")


class Sequences:
    def __init__(self, ordering: Ordering) -> None:
        self._ordering, self._count = ordering, 0

    @staticmethod
    def concern(op: Op, shadow: Shadow) -> bool:
        return releases(op) or (
            ("sequence", 0) in shadow.planes and (acquires(op) or op.name in STORES)
        )

    def access(
        self, op: Op, shadow: Shadow, blocks: Array, lanes: Array, cells: Array, wrote: Array
    ) -> None:
        """`wrote` is false for the elements of a compare-and-swap that failed."""
        current, releaser = shadow.plane("sequence"), shadow.plane("releaser")
        if op.name in STORES:
            ends = releaser[cells] != blocks[lanes] + 1 if is_atomic(op) else slice(None)
            current[cells[ends]] = releaser[cells[ends]] = 0
        if releases(op) and op.name not in LOADS:
            own_cells, own_lanes = cells[wrote], lanes[wrote]
            fresh = own_cells[current[own_cells] == 0]
            current[fresh] = np.arange(self._count + 1, self._count + 1 + len(fresh))
            self._count += len(fresh)
            releaser[own_cells] = blocks[own_lanes] + 1
            if op.name in STORES:  # of several blocks' stores, an acquire will read the last
                stays = releaser[own_cells] == blocks[own_lanes] + 1
                own_cells, own_lanes = own_cells[stays], own_lanes[stays]
            self._ordering.note(True, blocks, own_lanes, current[own_cells])
        if acquires(op):
            self._ordering.note(False, blocks, lanes, current[cells])
