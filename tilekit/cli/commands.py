"""The commands and their options."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cuda.tile as ct

from ..compiler import cache as jit_cache
from ..compiler import installation, tileiras
from ..core import modes
from ..emulation.patches import Patches
from ..errors import ArgumentError, TilekitError
from ..serving import bundle, warmup
from ..support.version import VERSION
from . import doctor, run, tune_moe


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilekit", description="Test and serve cuTile kernels.")
    parser.add_argument("--version", action="version", version=f"tilekit {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    target: dict[str, Any] = {"choices": modes.TARGETS, "metavar": "SM"}
    directory: dict[str, Any] = {
        "metavar": "DIR",
        "help": "the cache (default: the private per-user one)",
    }

    run.add_options(commands.add_parser("run", help="run a cuTile script on the CPU, unchanged"))

    check = commands.add_parser("doctor", help="check the GPU, driver, compiler and cache")
    check.add_argument("--json", action="store_true")

    commands.add_parser("install-compiler", help="give tilekit a tileiras of its own, with pip")

    cache = commands.add_parser("cache", help="list or clear the persistent cache")
    cache.add_argument("action", choices=["list", "clear"])
    cache.add_argument("--dir", type=Path, **directory)

    warm = commands.add_parser("warm", help="compile a manifest into the persistent cache")
    warm.add_argument("manifest", type=Path)
    warm.add_argument("--dir", type=Path, **directory)
    warm.add_argument("--target", action="append", help="repeatable (default: this GPU)", **target)

    pack = commands.add_parser("bundle", help="compile a manifest into one file")
    pack.add_argument("manifest", type=Path)
    pack.add_argument("-o", "--output", type=Path, required=True)
    pack.add_argument("--target", action="append", required=True, help="repeatable", **target)

    tune = commands.add_parser("tune-moe", help="tune the expert layer for a model on this GPU")
    tune_moe.add_options(tune)
    tune.add_argument("--dir", type=Path, **directory)

    migrate = commands.add_parser("migrate", help="bring an older manifest or bundle up to date")
    migrate.add_argument("file", type=Path)
    migrate.add_argument("-o", "--output", type=Path, help="default: the file itself")
    for command in (warm, pack, migrate):
        command.add_argument(
            "-j", "--jobs", type=int, help="compiles at a time (default: all cores)"
        )
    return parser


def _doctor(options: argparse.Namespace) -> int:
    facts = doctor.examine()
    print(json.dumps(facts, indent=2) if options.json else doctor.describe(facts))
    return int(
        not facts["reference_launch"]["ok"]
        or (facts["gpu"]["usable"] and not facts["gpu_launch"]["ok"])
    )


def _install_compiler(options: argparse.Namespace) -> int:
    installation.install()
    (path, origin), compiler = tileiras.locate(), tileiras.find()
    print(f"tilekit now uses tileiras {compiler.version} at {path} (found by {origin})")
    return 0


def _cache(options: argparse.Namespace) -> int:
    directory = options.dir or jit_cache.default_directory()
    if options.action == "clear":
        print(f"Removed {jit_cache.clear(directory)} entries from {directory}")
        return 0
    entries = jit_cache.entries(directory)
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{used}  {entry.size:9}  {entry.architecture:7} {entry.kernel}")
    print(f"{len(entries)} entries, {sum(entry.size for entry in entries)} bytes, in {directory}")
    return 0


def _warm(options: argparse.Namespace) -> int:
    directory = jit_cache.enable(options.dir) if options.dir else jit_cache.enable_default()
    if not os.access(directory, os.W_OK):
        raise ArgumentError(f"--dir {directory} is not writable. Choose another directory.")
    failed = False
    for target in options.target or [None]:
        with modes.backend("cuda", target):
            result = warmup.warmup_manifest(options.manifest, workers=options.jobs)
        print(result)
        failed |= bool(result.failures)
    return int(failed)


def _bundle(options: argparse.Namespace) -> int:
    print(
        bundle.export_bundle(options.manifest, options.output, options.target, workers=options.jobs)
    )
    print(f"Wrote {options.output}")
    return 0


def _migrate(options: argparse.Namespace) -> int:
    bundle.migrate(options.file, output := options.output or options.file, options.jobs)
    print(f"Wrote {output}")
    return 0


def _fail(error: Exception) -> int:
    print(f"tilekit: {error}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "run":
        try:
            run.check(options)
        except (TilekitError, OSError) as error:
            return _fail(error)
        return run.run(options)  # a script's errors keep their tracebacks
    command = {
        "doctor": _doctor,
        "install-compiler": _install_compiler,
        "cache": _cache,
        "warm": _warm,
        "bundle": _bundle,
        "migrate": _migrate,
        "tune-moe": tune_moe.run,
    }[options.command]
    with Patches() as patches:
        # A manifest names modules of the project that the user is in.
        patches.attribute(sys, "path", [*sys.path, os.getcwd()])
        try:
            return command(options)
        except (TilekitError, ct.TileError, OSError) as error:
            return _fail(error)
