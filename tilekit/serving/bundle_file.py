"""The bundle format: a zip of an index and cubins. Code is found by what it was compiled from."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilekit_reference import VERSION

from ..compiler import frontend
from ..core import modes
from ..errors import TilekitError
from ..support import storage
from . import manifest

FORMAT = storage.Format("tilekit bundle", 3, (".bundle", ".zip"), rb"PK.{28}index\.json")
_INDEX = "index.json"


class Origin(NamedTuple):
    """Everything that a cubin depends on, but for the compiler."""

    source: str
    """The digest of the bytecode, without paths or lines. It covers helpers and globals."""
    options: str
    target: str

    @classmethod
    def of(cls, bytecode: bytes, options: Any, target: str) -> "Origin":
        return cls(_digest(bytecode), json.dumps(options), target)


class Compiled(NamedTuple):
    kernel: str
    image: bytes
    written: list[int] | None
    """Version 1 did not say."""


@dataclass
class Bundle:
    made_with: dict[str, str]
    targets: list[str]
    entries: list[manifest.Entry]
    code: dict[Origin, Compiled] = field(default_factory=dict)
    version: int = FORMAT.version


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(row: dict[str, Any], bytecode_version: str) -> str:
    return _digest(json.dumps([row, bytecode_version], sort_keys=True).encode())


def write(path: manifest.PathLike, bundle: Bundle) -> None:
    rows = []
    for origin, (kernel, image, written) in sorted(bundle.code.items()):
        row = {"kernel": kernel, **origin._asdict(), "cubin": _digest(image), "written": written}
        rows.append(row | {"checksum": _checksum(row, bundle.made_with["bytecode"])})
    index = {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "made_with": bundle.made_with,
        "targets": bundle.targets,
        "entries": bundle.entries,
        "code": rows,
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for image in sorted({compiled.image for compiled in bundle.code.values()}):
            archive.writestr(f"{_digest(image)}.cubin", image)
    storage.save(Path(path), data.getvalue(), FORMAT)


def read(path: manifest.PathLike) -> Bundle:
    with storage.reading(path, FORMAT), zipfile.ZipFile(path) as archive:
        index = storage.versioned(json.loads(archive.read(_INDEX)), path, FORMAT)
        is_first = index["version"] == 1
        versions = (
            {"cuda_tile": index["cuda_tile"], "bytecode": VERSION}
            if is_first
            else index["made_with"]
        )
        targets = list(map(modes.check_target, index["targets"]))
        bundle = Bundle(versions, targets, manifest.entries_of(index), version=index["version"])
        frontend.has_dependent_launch(versions["bytecode"])
        for row in _first_rows(index) if is_first else index["code"]:
            if not is_first and row.pop("checksum") != _checksum(row, versions["bytecode"]):
                raise TilekitError(
                    f"The code of `{row.get('kernel')}` in bundle {path} has been edited. Export"
                    " the bundle again."
                )
            if _digest(image := archive.read(f"{row['cubin']}.cubin")) != row["cubin"]:
                raise ValueError(f"the cubin of {row['kernel']} does not match its checksum")
            origin = Origin(*(row[name] for name in Origin._fields))
            bundle.code[origin] = Compiled(row["kernel"], image, row["written"])
        return bundle


def _first_rows(index: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for entry in index["entries"]:
        with manifest.naming(entry):
            common = {"kernel": entry["kernel"], "source": entry["source"], "written": None}
            common["options"] = json.dumps(entry["key"]["options"])
            rows += [common | {"target": t, "cubin": c} for t, c in entry["cubins"].items()]
    return rows
