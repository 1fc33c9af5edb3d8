"""`tilekit run --advise`: advice on speed for each kernel that a program launches."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import cuda.tile as ct

from ..core import modes
from ..core.arguments import Arguments
from ..core.backend import Grid, Launch
from ..core.keys import CacheKey
from ..core.specialization import Family
from ..emulation.cutile_on_cpu import with_cutiles_hints
from ..emulation.patches import Patches
from ..errors import TilekitError
from ..inspection import gpus
from ..inspection.advice import Advice
from ..inspection.report import compile_aside, examine
from ..support import parallel


class Advisor:
    def __init__(self, target: str) -> None:
        self.target, self.gpu = target, gpus.typical(target)
        self.advice: dict[str, list[Advice]] = {}
        """By kernel."""
        self._largest: dict[tuple[Family, CacheKey], tuple[int, Grid, Arguments]] = {}

    def install(self, patches: Patches) -> None:
        patches.enter_context(modes.hooked(self._watch))

    def _watch(self, launch: Launch, submit: Callable[[], None]) -> None:
        family = launch.family
        arguments = with_cutiles_hints(launch) if family.is_plain_cutile else launch.arguments
        size, identity = sum(view.span for view in arguments.views), (family, arguments.key)
        if identity not in self._largest or size > self._largest[identity][0]:
            bare = {view: replace(view, array=None, owner=None) for view in arguments.views}
            self._largest[identity] = size, launch.grid, arguments.moved(bare, arguments.device)
        submit()

    def conclude(self) -> None:
        jobs = [
            partial(self._examine, family, grid, arguments)
            for (family, _), (_, grid, arguments) in self._largest.items()
        ]
        lines = dict.fromkeys(parallel.run(jobs, "inspecting", "specializations"))
        pieces = f"{sum(map(len, self.advice.values()))} piece(s) of advice for {self.target}"
        print(
            f"tilekit: {pieces}, on {len(jobs)} specialization(s)",
            *lines,
            sep="\n",
            file=sys.stderr,
        )

    def _examine(self, family: Family, grid: Grid, arguments: Arguments) -> str:
        key = arguments.key
        settings = (f"{name}={value}" for name, value in (key.constants | key.options).items())
        name = f"{key.kernel}({', '.join(settings)})"
        try:
            cubin = compile_aside(family, key, self.target)
        except (TilekitError, ct.TileError) as error:
            return f"\n{name} does not compile: {error}"
        report = examine(cubin, self.target, grid, arguments, self.gpu)
        own = self.advice.setdefault(key.kernel, [])
        own += [advice for advice in report.advice if advice not in own]
        facts = (
            f"\n{name}: {report.registers} registers, {report.stack_bytes} bytes of stack,"
            f" {report.shared_bytes} of shared memory"
        )
        return "\n".join([facts, *(map(str, report.advice) if report.advice else ["No advice."])])
