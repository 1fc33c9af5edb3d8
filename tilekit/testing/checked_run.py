"""The checks that `tilekit run` and the pytest plugin put round a whole program."""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tilekit_reference.interpreter.group import Trail
from tilekit_reference.sanitizer import Finding

from ..backends.cuda.status import gpu_status
from ..core import modes
from ..core.keys import CacheKey
from ..emulation import plain_cutile_on_cpu
from ..emulation.patches import Patches
from ..errors import ArgumentError, GpuError
from ..sanitizing import Log, Waivers, sarif
from ..support import storage
from .comparison import AGREE, DIFFER, Comparison
from .kernel_coverage import Kernel, KernelCoverage, relative


@dataclass
class Settings:
    prefix: str
    """What the names of the options begin with."""
    cpu: bool = False
    target: str | None = None
    multiprocessors: int | None = None
    """What the pretended GPU claims to have."""
    sanitize: bool = False
    keep_going: bool = False
    orders: int = 0
    sarif: Path | None = None
    padding: str | None = None
    exact_mma: str | None = None
    coverage: bool = False
    compare: bool = False
    compare_mib: float = 64
    compare_seconds: float = 10

    @classmethod
    def of(cls, prefix: str, options: dict[str, Any]) -> "Settings":
        """Takes the parsed options, by name. One that was not given is None."""
        given = {f.name: options[f.name] for f in fields(cls) if options.get(f.name) is not None}
        settings = cls(prefix, **given)
        for name in ("orders", "compare_mib", "compare_seconds"):
            option = prefix + name.replace("_", "-")
            if name in given and not given[name] > 0:
                raise ArgumentError(f"{option} is {given[name]}. Pass a positive number.")
            if name in given and name != "orders" and not settings.compare:
                raise ArgumentError(f"{option} is a budget for {prefix}compare. Add that.")
        if settings.compare:
            if settings.cpu or settings.target:
                option = prefix + ("cpu" if settings.cpu else "target")
                raise ArgumentError(f"{prefix}compare uses the real GPU. Leave out {option}.")
            if not (gpu := gpu_status()):
                raise GpuError(f"{prefix}compare needs a GPU. {gpu.reason}")
        if settings.target:
            modes.check_target(settings.target, f"{prefix}target")
            if not settings.cpu:
                raise ArgumentError(f"{prefix}target names the emulated GPU. Add {prefix}cpu.")
        if settings.exact_mma:
            settings._follow(modes.check_measured(f"{prefix}exact-mma", settings.exact_mma))
        if settings.sarif:
            settings.sarif = Path(settings.sarif).absolute()
            check_output(f"{prefix}sarif", settings.sarif, sarif.FORMAT)
        settings.keep_going |= settings.compare or bool(settings.sarif and not settings.sanitize)
        settings.sanitize |= bool(settings.keep_going or settings.orders or settings.sarif)
        return settings

    def _follow(self, architecture: str) -> None:
        """A program that picks its tiles by the GPU must see the one whose bits it is given."""
        other = gpu_status().architecture if self.compare else self.target
        if other not in (None, architecture):
            raise ArgumentError(
                f"{self.prefix}exact-mma is {architecture}, and the"
                f" {'GPU' if self.compare else 'target'} is {other}. Leave the option out."
            )
        self.target = architecture if self.cpu else None


def check_output(option: str, path: Path, format: storage.Format) -> None:
    storage.check_destination(path, format)
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ArgumentError(f"{option} cannot write {path}. Choose another folder.")


class CheckedRun:
    """`folders` are where to look for the project's pyproject.toml. The first is its root."""

    def __init__(self, settings: Settings, *folders: Path) -> None:
        self.settings, self._root = settings, folders[0]
        self.log = Log(Waivers(*folders), settings.keep_going)
        self.coverage = KernelCoverage()
        self.comparison = Comparison(
            settings.compare_mib, settings.compare_seconds, settings.padding
        )
        self.first_seen: dict[object, str] = {}
        """The test that came upon each finding."""
        self.padded: str | None = None
        """The latest load of undetermined padding."""

    def install(self, patches: Patches) -> None:
        settings = self.settings
        if settings.cpu:
            patches.enter_context(plain_cutile_on_cpu(settings.target, settings.multiprocessors))
        if settings.compare:
            self.comparison.install(patches)
        if settings.sanitize:
            patches.item(os.environ, "TILEKIT_SANITIZE", "1")  # for child processes
        patches.enter_context(
            modes.shared(
                target=settings.target,
                sanitizer=self.log.sanitizer() if settings.sanitize else None,
                orders=settings.orders,
                padding=settings.padding,
                exact_mma=settings.exact_mma,
                listeners=(self.coverage.record, self._note_padding),
            )
        )

    def _note_padding(self, function: Callable[..., Any], key: CacheKey, trail: Trail) -> None:
        if trail.padded and modes.effective().padding != "zero" and not self.settings.compare:
            lines = (f" at {relative(f.file)}:{f.line}" for f in trail.padded.location[:1])
            self.padded = f"kernel {key.kernel} loaded undetermined padding{''.join(lines)}"

    def padding_hint(self) -> str | None:
        """For a run or a test that has failed."""
        findings = [*self.log.findings, *(finding for finding, _ in self.log.waived.values())]
        is_ruled_out = self.settings.sanitize and all(f.kind != "undefined-value" for f in findings)
        if not self.padded or is_ruled_out:
            return None
        return (
            f"tilekit: {self.padded}, which is garbage here and often zero on a GPU. If the"
            f" program relies on that, try {self.settings.prefix}padding zero."
        )

    @property
    def failed(self) -> bool:
        tallies = self.comparison.tallies.values()
        return bool(self.log.findings) or any(tally.difference for tally in tallies)

    def settle(self) -> None:
        """Call it when the last launch is over, while coverage.py still measures."""
        if self.settings.coverage:
            self.coverage.settle()
            self.coverage.find_kernels_under(self._root)
        self.coverage.feed_coverage_py()

    def export(self) -> bytes:
        """For `absorb` in another process of the same run."""
        log, coverage = self.log, self.coverage
        findings = log.findings, log.waived, self.first_seen
        kernels = coverage.launches, dict(coverage.lines), coverage.defined
        return pickle.dumps((*findings, *kernels, dict(self.comparison.tallies)))

    def absorb(self, exported: bytes) -> None:
        findings, waived, first_seen, launches, lines, defined, tallies = pickle.loads(exported)
        self.first_seen = first_seen | self.first_seen
        for finding in findings:
            self.log.add(finding)
        self.log.waived |= waived
        self.coverage.launches += launches
        self.coverage.defined |= defined
        for kernel, own in lines.items():
            self.coverage.lines[kernel].add(own)
        for kernel, tally in tallies.items():
            self.comparison.tallies[kernel].add(tally)

    def save(self) -> None:
        if self.settings.sarif:
            sarif.save(self.settings.sarif, self.log, self._root)

    def summary(self, without: Finding | None = None) -> Iterator[str]:
        """`without` is a finding that a traceback has just shown."""
        settings, launches = self.settings, self.coverage.launches
        for finding in (finding for finding in self.log.findings if finding is not without):
            test = self.first_seen.get(finding.identity)
            yield f"{finding}\n" + f"First seen in {test}\n" * bool(test)
        yield from (f"{t.difference}\n" for t in self.comparison.tallies.values() if t.difference)
        if settings.coverage:
            yield "tilekit: the kernels' lines on the reference backend"
            yield from self.coverage.table()
        checks = f": {self.log.tally()}" * settings.sanitize
        if settings.compare:
            yield from self._comparisons()
            yield f"tilekit{checks}"
        elif launches:
            yield f"tilekit: {launches.total()} launch(es) of {len(launches)} kernel(s){checks}"
        else:
            yield "tilekit: no kernel was launched on the reference backend, so none was checked"

    def _comparisons(self) -> Iterator[str]:
        comparison, totals = self.comparison, Counter[str]()
        if not comparison.tallies:
            yield "tilekit: no kernel was launched on the GPU, so none was compared"
            return
        yield (
            f"tilekit: the GPU beside the reference backend, within {comparison.mib:g} MiB for a"
            f" launch and {comparison.seconds:g} s for a kernel"
        )
        for kernel, tally in sorted(comparison.tallies.items()):
            outcomes = ", ".join(f"{n} {outcome}" for outcome, n in sorted(tally.outcomes.items()))
            found = sum(_is_in(finding, kernel) for finding in self.log.findings)
            yield (
                f"  {kernel}: {tally.launches} launch(es), {tally.outcomes.total()} distinct:"
                f" {outcomes or 'none ran'}; {found} finding(s)"
            )
            for outcome, count in tally.outcomes.items():
                totals[outcome.partition(" ")[0]] += count
        yield (
            f"tilekit: {totals.total()} distinct launch(es) of {len(comparison.tallies)} kernel(s):"
            f" {totals[AGREE]} agree, {totals[DIFFER]} differ, {totals['left']} left out"
        )


def _is_in(finding: Finding, kernel: Kernel) -> bool:
    files = [frame.file for frame in finding.location[-1:]]
    return finding.kernel == kernel.name and files in ([], [kernel.file])
