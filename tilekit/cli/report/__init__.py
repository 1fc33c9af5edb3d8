"""`tilekit run --report`: one self-contained page about a program's launches."""

import sys
import threading
from collections import Counter
from pathlib import Path

from tilekit_reference.sanitizer import Finding

from ...core import modes
from ...emulation.patches import Patches
from ...inspection.advice import Advice
from ...sanitizing import Log
from ...support import storage
from . import page
from .survey import Survey

FORMAT = storage.Format(
    "tilekit report", 1, (".html", ".htm"), rb"<!doctype html>.{0,99}<title>tilekit report<"
)
MOST_LAUNCHES = 50
_MOST_REPEATS = 3


class Report:
    def __init__(self, log: Log) -> None:
        self._log, self._lock = log, threading.Lock()
        self._surveys: list[Survey] = []
        self._launches = 0
        self._latest: dict[int, Survey] = {}
        """By thread."""

    def install(self, patches: Patches) -> None:
        self._log.on_new.append(self._note)
        patches.enter_context(modes.shared(observers=(self._survey,), listeners=(self._settle,)))

    def _survey(self) -> Survey:
        with self._lock:
            self._launches += 1
            self._latest[threading.get_ident()] = survey = Survey(self._launches)
        return survey

    def _note(self, finding: Finding) -> None:
        if survey := self._latest.get(threading.get_ident()):
            survey.findings.append(finding)

    def _settle(self, *launch: object) -> None:
        """Keeps a launch that has ended if it has findings, or is among the first of its kernel."""
        if (survey := self._latest.pop(threading.get_ident(), None)) and survey.has_started:
            repeats = Counter(other.kernel for other in self._surveys)[survey.kernel]
            if survey.findings or (repeats < _MOST_REPEATS and len(self._surveys) < MOST_LAUNCHES):
                survey.draw()
                self._surveys.append(survey)

    def save(self, path: Path, advice: dict[str, list[Advice]]) -> None:
        storage.save(path, page.render(self._surveys, self._launches, advice).encode(), FORMAT)
        print(f"tilekit: wrote {path}", file=sys.stderr)
