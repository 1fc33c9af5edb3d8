"""Which kernels a run launched on the reference backend, and which of their lines ran."""

import ast
import contextlib
import gc
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cuda.tile as ct

from tilekit_reference.interpreter.group import Trail
from tilekit_reference.ir.flow import Flow

from ..compiler import frontend
from ..core.keys import CacheKey
from ..kernel import TileKernel
from . import statements
from .statements import Arc, Evidence

Line = tuple[str, int]


class Kernel(NamedTuple):
    file: str
    line: int
    name: str

    @classmethod
    def of(cls, kernel: Any) -> "Kernel":
        """Takes a ct.kernel, a tile_kernel or the function of either."""
        function = frontend.unwrap(kernel)[0] if isinstance(kernel, ct.kernel) else kernel
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        return cls(
            function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__
        )

    def __str__(self) -> str:
        return f"{self.name} ({relative(self.file)}:{self.line})"


def relative(file: str) -> str:
    return file.removeprefix(f"{os.getcwd()}{os.sep}")


@dataclass
class Lines:
    """Of a kernel and of the helpers that were compiled into it."""

    present: set[Line] = field(default_factory=set)
    arcs: set[tuple[str, Arc]] = field(default_factory=set)

    def add(self, other: "Lines") -> None:
        self.present |= other.present
        self.arcs |= other.arcs

    @property
    def missed(self) -> set[Line]:
        return self.present - {(file, arc[1]) for file, arc in self.arcs}


class KernelCoverage:
    def __init__(self) -> None:
        self.launches: Counter[Kernel] = Counter()
        self.lines: dict[Kernel, Lines] = defaultdict(Lines)
        self.defined: set[Kernel] = set()
        self._visits: dict[Flow, tuple[Kernel, CacheKey, set[int]]] = {}

    def record(self, function: Callable[..., Any], key: CacheKey, trail: Trail) -> None:
        self.launches[kernel := Kernel.of(function)] += 1
        if trail.flow:
            self._visits.setdefault(trail.flow, (kernel, key, set()))[2].update(trail.visited)

    def settle(self) -> None:
        """Works out the lines."""
        while self._visits:
            flow, (kernel, key, visited) = self._visits.popitem()
            for (file, function), evidence in _evidence(flow, kernel, key, visited).items():
                own = self.lines[kernel]
                own.present.update((file, line) for line in statements.lines(function.body))
                if evidence.ran:
                    own.arcs.update((file, arc) for arc in statements.arcs(function, evidence))

    def find_kernels_under(self, root: Path) -> None:
        living = (v for v in gc.get_objects() if issubclass(type(v), ct.kernel | TileKernel))
        for found in living:
            with contextlib.suppress(AttributeError):  # its construction failed half way
                file = (kernel := Kernel.of(found)).file
                if Path(file).is_relative_to(root) and "site-packages" not in file:
                    self.defined.add(kernel)

    def feed_coverage_py(self) -> None:
        """Python never runs a kernel's body, so a tracer cannot see it."""
        if not (module := sys.modules.get("coverage")) or not self.launches:
            return
        if not (measurement := getattr(module, "Coverage", None) and module.Coverage.current()):
            return
        self.settle()
        data = measurement.get_data()
        measured = {os.path.realpath(name): name for name in data.measured_files()}
        arcs = defaultdict(set)
        for file, arc in set().union(*(lines.arcs for lines in self.lines.values())):
            if name := measured.get(os.path.realpath(file)):
                arcs[name].add(arc)
        if data.has_arcs():
            data.add_arcs(arcs)
        else:
            data.add_lines({name: {b for _, b in own if b > 0} for name, own in arcs.items()})

    def table(self) -> Iterator[str]:
        for kernel in sorted(self.launches):
            lines = self.lines[kernel]
            count, missed = len(lines.present), lines.missed
            ran = f"{count - len(missed)} of {count} lines ran"
            never = f"; never ran: {_ranges(lines, kernel.file)}" if missed else ""
            yield f"  {kernel}: {self.launches[kernel]} launch(es), {ran}{never}"
        for kernel in sorted(self.defined - self.launches.keys()):
            yield f"  {kernel}: never launched"


def _evidence(
    flow: Flow, kernel: Kernel, key: CacheKey, visited: set[int]
) -> dict[tuple[str, ast.FunctionDef], Evidence]:
    found: dict[tuple[str, ast.FunctionDef], Evidence] = defaultdict(Evidence)
    known: dict[tuple[str, str, int], Evidence] = {}

    def about(*place: Any) -> Evidence:
        if place not in known:
            function = statements.function_at(*place)
            known[place] = found[place[0], function] if function else Evidence()
        return known[place]

    own = about(kernel.file, kernel.name, kernel.line)
    own.ran.add(kernel.line)
    own.constants = key.constants
    for block in flow.blocks:
        ops = [*block.ops, *(inner for op in block.ops for r in op.regions for inner in r.walk())]
        # The front end puts its own constants and assumptions on whatever line is near.
        ops = [op for op in ops if op.name not in ("constant", "assume")]
        if block.source and block.condition:
            ops.append(block.source)
            for frame in block.source.location[:1]:
                ways = about(frame.file, frame.function, frame.line).ways
                taken = ways.setdefault((frame.line, frame.column), set())
                pairs = zip((True, False), block.edges, strict=True)
                taken.update(way for way, edge in pairs if edge.target.number in visited)
        for frame in (frame for op in ops for frame in op.location):
            evidence = about(frame.file, frame.function, frame.line)
            evidence.compiled.add(frame.line)
            evidence.ran.update([frame.line] * (block.number in visited))
    return found


def _ranges(lines: Lines, own_file: str) -> str:
    """Such as `12-14, 20, helpers.py:7`. A range goes on over lines that hold no statement."""
    runs: list[list[Line]] = [[]]
    missed = lines.missed
    for line in sorted(lines.present, key=lambda line: (line[0] != own_file, line)):
        if line not in missed or (runs[-1] and runs[-1][0][0] != line[0]):
            runs.append([])
        runs[-1] += [line] * (line in missed)
    parts = []
    for (file, first), (_, last) in ((run[0], run[-1]) for run in runs if run):
        prefix = "" if file == own_file else f"{relative(file)}:"
        parts.append(f"{prefix}{first}" + f"-{last}" * (last > first))
    return ", ".join(parts)
