"""Finds the configurations whose results differ from those of the majority."""

from itertools import zip_longest

from ..arrays import Stream, View, place_name
from ..backends.cuda import memory
from . import comparison
from .tolerance import Tolerance
from .trials import Candidate

_MOST_GROUPS = 4
"""Each needs a copy of the outputs. Later configurations that match none stand alone."""


class Consensus:
    """Sorts configurations into groups by their results. The largest group is taken to be right."""

    def __init__(self, tolerance: Tolerance, stream: Stream) -> None:
        self._tolerance, self._stream = tolerance, stream
        self.groups: list[list[Candidate]] = []
        self._results: list[list[View]] = []
        self._differences: dict[tuple[int, int], str] = {}

    def add(self, candidate: Candidate, outputs: list[View]) -> None:
        """No work on the outputs may be pending."""
        differences = []
        for group, results in zip(self.groups, self._results, strict=False):
            if (difference := self._difference(results, outputs)) is None:
                group.append(candidate)
                return
            differences.append(difference)
        for other, difference in enumerate(differences):
            self._differences[other, len(self.groups)] = difference
        self.groups.append([candidate])
        if len(self._results) < _MOST_GROUPS:
            self._results.append([memory.copy_of(view) for view in outputs])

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

    def _difference(self, results: list[View], outputs: list[View]) -> str | None:
        if unlike := unlike_arrays(results, outputs):
            return f"in {unlike}"
        for ours, theirs in zip(results, outputs, strict=True):
            if count := comparison.differences(ours, theirs, self._tolerance, self._stream):
                return f"in {count} element(s) of `{ours.name}`"
        return None


def unlike_arrays(ours: list[View], theirs: list[View]) -> str | None:
    """Says how two runs' results differ, if they cannot even be compared."""
    a, b = (
        [f"`{v.name}` as {v.dtype}{list(v.shape)} on {place_name(v.device)}" for v in views]
        for views in (ours, theirs)
    )
    pairs = zip_longest(b, a, fillvalue="nothing")
    return next((f"giving {one} for {other}" for one, other in pairs if one != other), None)
