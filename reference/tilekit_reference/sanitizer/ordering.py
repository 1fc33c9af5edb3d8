"""Happens-before between blocks, from their release and acquire operations.

A block's life is cut into epochs, each ended by a release. What a block knows is the set of
epochs that it has acquired, held as the bits of an int. Synchronisation is only logged until some
pair of accesses needs an answer, which in most kernels is never.
"""

from collections import defaultdict
from itertools import groupby
from operator import itemgetter

import numpy as np

from ..ir.elements import Array

_LOG_LIMIT = 1 << 22


class Ordering:
    def __init__(self, blocks: int) -> None:
        self._epochs = np.zeros(blocks, np.int64)
        self._released = np.zeros(blocks, np.bool_)
        self._log: list[tuple[Array, Array, Array, bool, bool]] = []
        self._logged = 0
        self._bits: dict[tuple[int, int], int] = {}
        self._known: dict[int, int] = defaultdict(int)
        self._published: dict[int, int] = defaultdict(int)

    def epochs(self, blocks: Array, releasing: bool) -> Array:
        """The epochs of an access. Releases in a row share one, so a spin loop adds none."""
        if not releasing:
            self._epochs[blocks] += self._released[blocks]
        self._released[blocks] = releasing
        return self._epochs[blocks]

    def synchronise(self, blocks: Array, addresses: Array, acquire: bool, release: bool) -> None:
        """Element `i` of an atomic access, in order, is by `blocks[i]` at `addresses[i]`."""
        self._log.append((blocks, self._epochs[blocks], addresses, acquire, release))
        self._logged += len(blocks) + 64
        if self._logged > _LOG_LIMIT:
            self._replay()

    def precedes(self, earlier_block: int, epoch: int, block: int) -> bool:
        self._replay()
        bit = self._bits.get((earlier_block, epoch))
        return bit is not None and bool(self._known[block] >> bit & 1)

    def _replay(self) -> None:
        known, published = self._known, self._published
        for blocks, epochs, addresses, acquire, release in self._log:
            rows = zip(blocks.tolist(), epochs.tolist(), addresses.tolist(), strict=True)
            for (block, epoch), elements in groupby(rows, itemgetter(0, 1)):
                # Locations mostly hold the same few sets, which are then merged once.
                holders = defaultdict(list)
                for address in {address for _, _, address in elements}:
                    holders[id(published[address])].append(address)
                for same in holders.values() if acquire else ():
                    known[block] |= published[same[0]]
                if release:
                    known[block] |= 1 << self._bits.setdefault((block, epoch), len(self._bits))
                    for same in holders.values():
                        published.update(dict.fromkeys(same, published[same[0]] | known[block]))
        self._log, self._logged = [], 0
