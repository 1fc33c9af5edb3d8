"""Finds the configurations whose results differ from those of the majority."""

import numpy as np

from ..arrays import Stream, View, require
from ..backends.cuda import staging
from . import comparison
from .bench import Bench
from .tolerance import Tolerance
from .trials import Candidate

_MOST_GROUPS = 4
"""Each needs a copy of the outputs. Later configurations that match none stand alone."""


class Consensus:
    """Sorts configurations into groups by their results. The largest group is taken to be right."""

    def __init__(self, bench: Bench, outputs: list[View], tolerance: Tolerance) -> None:
        self.bench, self.outputs, self.tolerance = bench, outputs, tolerance
        self.groups: list[list[Candidate]] = []
        self._results: list[dict[View, View]] = []
        self._counts = np.zeros(comparison.BLOCKS, np.int32)
        host = require("counts", self._counts)
        self._device_counts = bench.copies([host])[host]
        self._differences: dict[tuple[int, int], str] = {}

    def add(self, candidate: Candidate) -> None:
        """The candidate has just run, so the outputs hold its results."""
        differences = []
        for group, results in zip(self.groups, self._results, strict=False):
            if (difference := self._difference(results)) is None:
                group.append(candidate)
                return
            differences.append(difference)
        for other, difference in enumerate(differences):
            self._differences[other, len(self.groups)] = difference
        self.groups.append([candidate])
        if len(self._results) < _MOST_GROUPS:
            self._results.append(self.bench.copies(self.outputs))

    def majority(self) -> list[Candidate]:
        """In a tie, the group of the earliest configuration, which the CPU runs too."""
        return max(self.groups, key=len)

    def reject_minority(self) -> list[Candidate]:
        """Returns the majority."""
        right = self.groups.index(self.majority())
        for number, group in enumerate(self.groups):
            for candidate in group if number != right else ():
                where = self._differences[min(number, right), max(number, right)]
                candidate.reject(
                    "disagrees", f"differs from {self.groups[right][0].trial.config} {where}"
                )
        return self.groups[right]

    def _difference(self, results: dict[View, View]) -> str | None:
        counts, stream = self._device_counts, Stream(self.bench.stream)
        for view in self.outputs:
            blocks = comparison.compare(results[view], view, counts, self.tolerance, stream)
            staging.copier(stream.handle)(self._counts.ctypes.data, counts.address, counts.span)
            if different := int(self._counts[:blocks].sum()):
                return f"in {different} element(s) of `{view.name}`"
        return None
