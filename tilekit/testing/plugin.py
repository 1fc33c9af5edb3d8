"""The pytest plugin's work, once one of its options is used."""

import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tilekit_reference.sanitizer import Finding, SanitizerError

from ..emulation.patches import Patches
from ..errors import TilekitError
from ..serving import manifest
from ..support import storage
from .checked_run import CheckedRun, Settings


def install(config: pytest.Config, options: dict[str, Any]) -> None:
    """`options` are the plugin's own, without their prefix."""
    config.add_cleanup((patches := Patches()).close)
    if path := options.pop("manifest"):
        try:
            storage.check_destination(Path(path), manifest.FORMAT)
        except TilekitError as error:
            raise pytest.UsageError(f"--tilekit-manifest: {error}") from None
        config.pluginmanager.register(_Manifest(Path(path).absolute()))
    if any(value is not None for value in options.values()):
        try:
            run = CheckedRun(Settings.of("--tilekit-", options), config.rootpath, Path())
        except TilekitError as error:
            raise pytest.UsageError(str(error)) from None
        run.install(patches)
        config.pluginmanager.register(_Checks(run))


class _Checks:
    def __init__(self, run: CheckedRun) -> None:
        self._run, self._hints = run, list[str]()
        run.log.on_new.append(self._note_test)

    def _note_test(self, finding: Finding) -> None:
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            self._run.first_seen.setdefault(finding.identity, test.rpartition(" ")[0])

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside pytest-cov's, which stops measuring
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._run.settle()

    def pytest_runtest_logstart(self) -> None:
        self._run.padded = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        is_explained = call.excinfo and call.excinfo.errisinstance(SanitizerError)
        if report.failed and not is_explained and (hint := self._run.padding_hint()):
            report.tilekit_hint = hint
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hint := getattr(report, "tilekit_hint", None):
            self._hints.append(f"{report.nodeid}: {hint.removeprefix('tilekit: ')}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if exported := getattr(node, "workeroutput", {}).get("tilekit_checks"):
            self._run.absorb(exported)

    @pytest.hookimpl(trylast=True)  # after the teardown of the session's fixtures
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["tilekit_checks"] = self._run.export()
            return
        self._run.save()
        # Without keep_going a finding has failed its test, unless the test expected it.
        if self._run.settings.keep_going and self._run.failed and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not config.option.collectonly:
            fails = self._run.settings.keep_going and self._run.failed
            terminalreporter.section("tilekit", red=fails)
            for line in (*self._hints, *self._run.summary()):
                terminalreporter.line(line)


class _Manifest:
    """Only a run that passes replaces the manifest. Any other may have missed some keys."""

    def __init__(self, path: Path) -> None:
        self._path, self._entries = path, list[manifest.Entry]()
        self._has_run_a_test, self._outcome = False, ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_run_a_test |= report.when == "call" and not report.skipped

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._entries += json.loads(getattr(node, "workeroutput", {}).get("tilekit_manifest", "[]"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        entries, path = self._entries + manifest.used(), self._path
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["tilekit_manifest"] = json.dumps(entries)
        elif not self._has_run_a_test:
            self._outcome = f"no test ran, so {path} was left alone"
        elif (session.exitstatus or not entries) and storage.holds(path, manifest.FORMAT):
            manifest.write(path, manifest.read(path) + entries)
            cause = "did not pass" if session.exitstatus else "launched no kernel"
            self._outcome = f"this run {cause}, so {path} keeps its earlier entries"
        else:
            manifest.write(path, entries)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outcome:
            terminalreporter.line(f"tilekit: {self._outcome}")
