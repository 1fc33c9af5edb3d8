"""`tilekit run --report`: one self-contained page about a program's launches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilekit_reference.sanitizer import Finding, Sanitizer, SanitizerError

from ...core import modes
from ...support import storage
from . import page
from .survey import Survey

FORMAT = storage.Format(
    "tilekit report", 1, (".html", ".htm"), rb"<!doctype html>.{0,99}<title>tilekit report<"
)
MOST_LAUNCHES = 50
_MOST_REPEATS = 3


class Report:
    def __init__(self) -> None:
        self.surveys: list[Survey] = []
        self.findings: dict[tuple[object, ...], Finding] = {}
        self.launches = 0
        self._latest: Survey | None = None

    @contextmanager
    def recording(self, stop_at_finding: bool) -> Iterator[None]:
        def survey() -> Survey:
            self._settle()
            self.launches += 1
            self._latest = Survey(self.launches)
            return self._latest

        def on_finding(finding: Finding) -> None:
            identity = finding.kind, finding.location, finding.other_location
            if identity not in self.findings and self._latest:
                self.findings[identity] = finding
                self._latest.findings.append(finding)
                if not stop_at_finding:
                    print(finding, file=sys.stderr)
            if stop_at_finding:
                raise SanitizerError(finding)

        with modes.observing(survey), modes.changed(sanitizer=lambda: Sanitizer(False, on_finding)):
            yield

    def _settle(self) -> None:
        """Keeps the last launch if it has findings, or is among the first of its kernel."""
        if (survey := self._latest) and survey.has_started:
            repeats = sum(other.kernel == survey.kernel for other in self.surveys)
            if survey.findings or (repeats < _MOST_REPEATS and len(self.surveys) < MOST_LAUNCHES):
                survey.draw()
                self.surveys.append(survey)
        self._latest = None

    def save(self, path: Path) -> None:
        self._settle()
        storage.save(path, page.render(self.surveys, self.launches).encode(), FORMAT)
        print(f"tilekit: {len(self.findings)} finding(s); wrote {path}", file=sys.stderr)
