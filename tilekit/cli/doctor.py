"""What `tilekit doctor` finds out."""

import os
from dataclasses import asdict
from typing import Any

import cuda.tile as ct
import numpy as np

from .. import driver
from ..backends.cuda.status import gpu_status
from ..compiler import cache, tileiras
from ..core import modes
from ..errors import TilekitError
from ..kernel import tile_kernel
from ..support.version import VERSION


@tile_kernel
def _double(x: ct.Array) -> None:
    ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (16,)) * 2)


def _launch(backend: str) -> dict[str, Any]:
    x = np.arange(40, dtype=np.float32)
    with modes.backend(backend):
        _double[3](x)
    if not np.array_equal(x, np.arange(0, 80, 2)):
        raise TilekitError("The test kernel gave a wrong result.")
    return {}


def _driver() -> dict[str, Any]:
    major, rest = divmod(driver.get("cuDriverGetVersion"), 1000)
    return {"cuda_version": f"{major}.{rest // 10}"}


def _compiler() -> dict[str, Any]:
    (path, origin), compiler = tileiras.locate(), tileiras.find()
    if not compiler.architectures:
        raise TilekitError(f"{path} (from {origin}) does not answer --help. Reinstall it.")
    # With no GPU, any architecture shows whether the installation works.
    architecture = gpu_status().architecture or compiler.architectures[0]
    compiler.require(architecture)
    compiler.check(architecture)
    return {
        "path": str(path),
        "found_by": origin,
        "version": compiler.version,
        "architectures": compiler.architectures,
        "compiled_for": architecture,
    }


def _cache() -> dict[str, Any]:
    directory = cache.default_directory()
    if directory.exists() and (problem := cache.exposure(directory.resolve())):
        raise TilekitError(f"{directory} would be refused: {problem}.")
    entries = cache.entries(directory)
    return {
        "directory": os.fspath(directory),
        "entries": len(entries),
        "bytes": sum(entry.size for entry in entries),
    }


def examine() -> dict[str, Any]:
    facts: dict[str, Any] = {
        "versions": {"tilekit": VERSION, "cuda_tile": ct.__version__, "numpy": np.__version__},
        "gpu": asdict(gpu_status()),
    }
    checks = {
        "driver": _driver,
        "tileiras": _compiler,
        "cache": _cache,
        "reference_launch": lambda: _launch("reference"),
        "gpu_launch": lambda: _launch("cuda"),
    }
    for name, check in checks.items():
        try:
            facts[name] = {"ok": True, **check()}
        except (TilekitError, ct.TileError, OSError) as error:
            facts[name] = {"ok": False, "reason": str(error)}
    return facts


def describe(facts: dict[str, Any]) -> str:
    lines = []
    for subject, details in facts.items():
        verdict = {True: "ok", False: "NO", None: ""}[details.get("ok", details.get("usable"))]
        lines.append(f"{subject.replace('_', ' '):18}{verdict}".rstrip())
        lines += [
            f"  {name.replace('_', ' ')}: {' '.join(value) if isinstance(value, list) else value}"
            for name, value in details.items()
            if name not in ("ok", "usable") and value is not None
        ]
    return "\n".join(lines)
