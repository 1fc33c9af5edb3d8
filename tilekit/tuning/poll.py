"""Which configurations to believe."""

import numpy as np

from ..arrays import Stream, View, require
from ..backends.cuda import staging
from . import comparison
from .bench import Bench
from .tolerance import Tolerance
from .trials import Candidate

_MOST_CAMPS = 4
"""Each needs a copy of the outputs. Later configurations that match none stand alone."""


class Poll:
    """Sorts configurations into camps by their results. The largest camp is taken to be right."""

    def __init__(self, bench: Bench, outputs: list[View], tolerance: Tolerance) -> None:
        self.bench, self.outputs, self.tolerance = bench, outputs, tolerance
        self.camps: list[list[Candidate]] = []
        self._results: list[dict[View, View]] = []
        self._counts = np.zeros(comparison.BLOCKS, np.int32)
        host = require("counts", self._counts)
        self._device_counts = bench.copies([host])[host]
        self._differences: dict[tuple[int, int], str] = {}

    def count(self, candidate: Candidate) -> None:
        """Its results are in the outputs."""
        differences = []
        for camp, results in zip(self.camps, self._results, strict=False):
            if (difference := self._difference(results)) is None:
                camp.append(candidate)
                return
            differences.append(difference)
        for other, difference in enumerate(differences):
            self._differences[other, len(self.camps)] = difference
        self.camps.append([candidate])
        if len(self._results) < _MOST_CAMPS:
            self._results.append(self.bench.copies(self.outputs))

    def majority(self) -> list[Candidate]:
        """In a tie, the camp of the earliest configuration, which the CPU runs too."""
        return max(self.camps, key=len)

    def settle(self) -> list[Candidate]:
        right = self.camps.index(self.majority())
        for number, camp in enumerate(self.camps):
            for candidate in camp if number != right else ():
                where = self._differences[min(number, right), max(number, right)]
                candidate.set_aside(
                    "disagrees", f"differs from {self.camps[right][0].trial.config} {where}"
                )
        return self.camps[right]

    def _difference(self, results: dict[View, View]) -> str | None:
        counts, stream = self._device_counts, Stream(self.bench.stream)
        for view in self.outputs:
            blocks = comparison.compare(results[view], view, counts, self.tolerance, stream)
            staging.copier(stream.handle)(self._counts.ctypes.data, counts.address, counts.span)
            if different := int(self._counts[:blocks].sum()):
                return f"in {different} element(s) of `{view.name}`"
        return None
