"""`tilekit run`: a plain cuTile script, unchanged."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from ..core import modes
from ..emulation import plain_cutile_on_cpu
from ..emulation.patches import Patches
from ..errors import ArgumentError
from ..support import storage
from . import report


def add_options(run: argparse.ArgumentParser) -> None:
    run.add_argument("--sanitize", action="store_true", help="stop at the first finding")
    run.add_argument("--report", type=Path, metavar="HTML", help="write a page about the launches")
    run.add_argument(
        "--target", help="refuse what this architecture lacks", choices=modes.TARGETS, metavar="SM"
    )
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def check(options: argparse.Namespace) -> None:
    if not options.script.is_file():
        raise ArgumentError(f"The script {options.script} does not exist. Pass a Python file.")
    if output := options.report:
        storage.check_destination(output, report.FORMAT)
        if not os.access(output.absolute().parent, os.W_OK):
            raise ArgumentError(f"--report cannot write {output}. Choose another folder.")


def run(options: argparse.Namespace) -> int:
    script, page = options.script, report.Report()
    output = options.report and options.report.absolute()
    with Patches() as patches:
        patches.enter_context(plain_cutile_on_cpu(options.target))
        patches.enter_context(modes.backend("reference", options.target))
        patches.attribute(sys, "argv", [str(script), *options.arguments])
        patches.attribute(sys, "path", [str(script.resolve().parent), *sys.path])
        if options.sanitize:
            patches.item(os.environ, "TILEKIT_SANITIZE", "1")
        if output:
            patches.callback(page.save, output)
            patches.enter_context(page.recording(stop_at_finding=options.sanitize))
        runpy.run_path(str(script.absolute()), run_name="__main__")
    return int(bool(page.findings))
