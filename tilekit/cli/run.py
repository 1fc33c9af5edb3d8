"""`tilekit run`: a plain cuTile program, unchanged."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from tilekit_reference.interpreter.group import PADDINGS
from tilekit_reference.sanitizer import SanitizerError

from ..compiler import tileiras
from ..core import modes
from ..emulation.patches import Patches
from ..errors import ArgumentError, TilekitError
from ..inspection.advice import Advice
from ..testing.checked_run import CheckedRun, Settings, check_output
from . import report, script
from .advisor import Advisor


def add_options(run: argparse.ArgumentParser) -> None:
    option, flag = run.add_argument, partial(run.add_argument, action="store_true")
    flag("--sanitize", help="stop at the first finding")
    flag("--keep-going", help="sanitize, collect the findings, and fail at the end")
    option("--orders", type=int, metavar="N", help="sanitize in N more orders of blocks")
    option("--sarif", type=Path, metavar="PATH", help="sanitize, and write the findings as SARIF")
    option("--report", type=Path, metavar="HTML", help="write a page about the launches")
    option("--padding", choices=PADDINGS, help="what undetermined padding reads as (huge)")
    option("--exact-mma", metavar="SM", help="give the bits of this GPU's tensor cores (sm_90)")
    flag("--advise", help="compile each kernel, for sm_90 by default, and say what is slow")
    flag("--coverage", help="list the kernels launched, and their lines that never ran")
    flag("--compare", help="run on the GPU, and repeat its launches on the CPU, sanitized")
    option("--compare-mib", type=float, metavar="MIB", help="the largest launch to repeat (64)")
    option("--compare-seconds", type=float, metavar="S", help="the time for each kernel (10)")
    option("--target", help="refuse what this GPU lacks", choices=modes.TARGETS, metavar="SM")
    flag("-m", dest="is_module", help="the program is a module, as for python -m")
    option("script", help="a Python file, or with -m a module")
    option("arguments", nargs=argparse.REMAINDER, help="passed to the program")


def check(options: argparse.Namespace) -> None:
    """Refuses what it can before the program starts."""
    name = options.script
    if options.is_module:
        package = name.partition(".")[0]  # looking further would import it
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise ArgumentError(f"-m names {name}, which is no module here. Check its name.")
    elif not Path(name).is_file():
        raise ArgumentError(f"The script {name} does not exist. Pass a Python file.")
    if options.report:
        check_output("--report", options.report, report.FORMAT)
    if options.advise:
        if options.compare:
            raise ArgumentError("--advise runs on the CPU, and --compare on a GPU. Choose one.")
        options.target = options.target or "sm_90"
        tileiras.find().require(options.target)
    _checked_run(options)


def _checked_run(options: argparse.Namespace) -> CheckedRun:
    keep_going = options.keep_going or bool(options.report and not options.sanitize)
    settings = Settings.of(
        "--", vars(options) | {"cpu": not options.compare, "keep_going": keep_going}
    )
    beside = [] if options.is_module else [Path(options.script).resolve().parent]
    return CheckedRun(settings, Path.cwd(), *beside)


def run(options: argparse.Namespace) -> int:
    checked = _checked_run(options)
    outputs: list[Callable[[], None]] = [checked.save]
    advice: dict[str, list[Advice]] = {}
    with Patches() as patches:
        if options.advise:
            (advisor := Advisor(options.target)).install(patches)
            # A grid that is sized by the GPU must be judged at its real size.
            checked.settings.multiprocessors = advisor.gpu and advisor.gpu.multiprocessors
            advice = advisor.advice
            outputs.append(advisor.conclude)
        checked.install(patches)
        if checked.settings.cpu:
            patches.enter_context(modes.backend("reference", checked.settings.target))
        if options.report:
            (page := report.Report(checked.log)).install(patches)
            outputs.append(partial(page.save, options.report.absolute(), advice))
        conclude = partial(_conclude, checked, outputs)
        return script.run(options.script, options.is_module, options.arguments, conclude)


def _conclude(
    checked: CheckedRun, outputs: list[Callable[[], None]], status: int, error: BaseException | None
) -> int:
    checked.settle()
    is_unexplained = status and not isinstance(error, SanitizerError | KeyboardInterrupt)
    if is_unexplained and (hint := checked.padding_hint()):
        print(hint, file=sys.stderr)
    if checked.settings.sanitize or checked.settings.coverage:
        shown = error.finding if isinstance(error, SanitizerError) else None
        print(*checked.summary(without=shown), sep="\n", file=sys.stderr)
    for write in outputs:
        try:
            write()
        except TilekitError as failure:
            print(f"tilekit: {failure}", file=sys.stderr)
            status = status or 2
    return status or int(checked.failed)
