"""The distinct findings of a run, and its verdict on each new one."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from tilekit_reference.ir import Location
from tilekit_reference.sanitizer import Finding, Sanitizer, SanitizerError

from . import allocations
from .waivers import Waivers

Waived = tuple[Finding, str]
"""A finding, and where it is waived."""


class Log:
    def __init__(self, waivers: Waivers, keep_going: bool = False) -> None:
        self._waivers, self._keep_going = waivers, keep_going
        self.findings: list[Finding] = []
        self.waived: dict[object, Waived] = {}
        self.on_new: list[Callable[[Finding], None]] = []
        self._known: dict[object, Finding] = {}
        self._lock, self._process = threading.Lock(), os.getpid()

    def sanitizer(
        self, unwritten: bool | Collection[str] = False, seen: set[str] | None = None
    ) -> Callable[[], Sanitizer]:
        return partial(Sanitizer, self, allocations.find, unwritten, seen)

    def waives(self, kind: str, kernel: str, location: Location) -> bool:
        return bool(self._waivers.source(kind, kernel, location))

    def report(self, finding: Finding) -> bool:
        places = finding.location, finding.other_location
        if source := self._waivers.source(finding.kind, finding.kernel, *places):
            self.waived.setdefault(finding.identity, (finding, source))
            return True
        self.add(finding)
        # What a forked child collects would reach nobody.
        if not self._keep_going or os.getpid() != self._process:
            raise SanitizerError(finding)
        return False

    def add(self, finding: Finding) -> None:
        with self._lock:
            known = self._known.get(finding.identity)
            if known not in self.findings:  # it is new, or the user has emptied the list
                self.findings.append(finding)
                for notify in self.on_new:
                    notify(finding)
            elif known and known.equal_values and not finding.equal_values:
                self.findings[self.findings.index(known)] = finding
            else:
                return
            self._known[finding.identity] = finding

    def tally(self) -> str:
        kinds = Counter(finding.kind for finding in self.findings)
        sources = Counter(source for _, source in self.waived.values())
        return f"{_counted(kinds, 'finding(s)')}, {_counted(sources, 'waived')}"


def _counted(counts: Counter[str], noun: str) -> str:
    parts = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    return f"{counts.total()} {noun}" + f" ({parts})" * bool(parts)
