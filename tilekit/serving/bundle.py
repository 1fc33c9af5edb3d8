"""Bundles: a manifest's kernels compiled for several GPUs, in one file that needs no tileiras."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cuda.tile as ct

from .. import driver
from ..backends.cuda import context
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin, written_by
from ..core import modes
from ..core.keys import CacheKey
from ..core.specialization import Specialization, Target
from ..errors import ArgumentError, TilekitError
from ..support import storage
from . import manifest, warmup

FORMAT = storage.Format("tilekit bundle", 1, (".bundle", ".zip"), rb"PK.{28}index\.json")
_INDEX = "index.json"


def _fingerprint(specialization: Specialization) -> str:
    """Covers helpers and globals too, and not the files' paths, comments or line numbers."""
    return hashlib.sha256(specialization.export(with_lines=False)).hexdigest()


def export_bundle(
    manifest_path: str | os.PathLike[str],
    path: str | os.PathLike[str],
    targets: Sequence[str],
    *,
    workers: int | None = None,
) -> warmup.WarmupReport:
    """Compiles what a manifest names for each target, with or without a GPU."""
    targets = [modes.check_target(t) for t in ([targets] if isinstance(targets, str) else targets)]
    if not targets:
        raise ArgumentError("`targets` is empty. Name an architecture, such as 'sm_90'.")
    wanted = [
        (entry, family.get(entry.key()))
        for entry in manifest.read(manifest_path)
        for family in entry.families()
    ]

    def build(specialization: Specialization, target: str) -> CacheKey:
        CudaBackend(None, target).warm(specialization)
        return specialization.key

    jobs = [(entry.name, partial(build, s, target)) for entry, s in wanted for target in targets]
    report = warmup.run(jobs, workers).check()
    rows, cubins = [], {}
    for entry, specialization in wanted:
        digests = {}
        for target in targets:
            cubin = specialization.built[Target("cuda", target)].image
            digests[target] = hashlib.sha256(cubin).hexdigest()
            cubins[digests[target]] = cubin
        rows.append(entry.to_json() | {"source": _fingerprint(specialization), "cubins": digests})
    index = {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "cuda_tile": ct.__version__,
        "targets": targets,
        "entries": rows,
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for digest, cubin in cubins.items():
            archive.writestr(f"{digest}.cubin", cubin)
    storage.save(Path(path), data.getvalue(), FORMAT)
    return report


def load_bundle(path: str | os.PathLike[str]) -> list[CacheKey]:
    """Makes a bundle's kernels warm, or none of them. A bundle is code: load only your own."""
    with storage.reading(path, FORMAT), zipfile.ZipFile(path) as archive:
        index = storage.versioned(json.loads(archive.read(_INDEX)), path, FORMAT)
        targets = index["targets"]
        rows = [
            (
                manifest.Entry(row["kernel"], row["key"]),
                row["source"],
                {target: _cubin(archive, digest) for target, digest in row["cubins"].items()},
            )
            for row in index["entries"]
        ]
    device = driver.current_device() if driver.has_device() else None
    if device is not None and (here := driver.device(device).architecture) not in targets:
        raise TilekitError(
            f"Bundle {path} holds code for {', '.join(targets)}, and this GPU is {here}. Export it"
            " again with that target."
        )
    matched = [(_match(path, index, entry, source), cubins) for entry, source, cubins in rows]
    for specializations, cubins in matched:
        for specialization in specializations:
            for target, cubin in cubins.items():
                specialization.install(
                    Target("cuda", target),
                    Cubin(specialization.key, cubin, written_by(specialization.export())),
                )
            if device is not None:
                CudaBackend(device, None).warm(specialization)
    context.bundled.update(targets)
    return [specializations[0].key for specializations, _ in matched]


def _cubin(archive: zipfile.ZipFile, digest: str) -> bytes:
    cubin = archive.read(f"{digest}.cubin")
    if hashlib.sha256(cubin).hexdigest() != digest:
        raise ValueError("a cubin does not match its checksum")
    return cubin


def _match(
    path: Any, index: dict[str, Any], entry: manifest.Entry, source: str
) -> list[Specialization]:
    key, matching = entry.key(), []
    for family in entry.families():
        try:
            if _fingerprint(family.get(key)) == source:
                matching.append(family.get(key))
        except (ct.TileError, TypeError, ValueError):
            pass  # the kernel no longer even takes these arguments
    if not matching:
        raise TilekitError(
            f"Bundle {path} does not match the source of kernel {entry.name}: the kernel, a helper"
            f" or a global has changed, or cuda-tile has (then {index.get('cuda_tile')}, now"
            f" {ct.__version__}). Export the bundle again."
        )
    return matching
