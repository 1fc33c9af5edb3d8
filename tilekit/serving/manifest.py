"""Manifests: the keys and the library operations that a run used, as versioned JSON."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..core.identity import name_of
from ..core.specialization import Family, Specialization
from ..errors import TilekitError
from ..kernel import TileKernel, kernel_of
from ..ops import usage
from ..ops.operation import Operation, recorded
from ..support import storage
from ..tuning import choices
from ..tuning.functions import TunedFunction, tuner_of
from ..tuning.space import TuningKey
from . import names, stored_keys, version1_moe, version2_moe

FORMAT = storage.Format("tilekit manifest", 3, (".json",), rb'\s*\{.*"tilekit manifest"')
Entry = dict[str, Any]
"""A kernel with one of its keys, an operation with its token counts, or a choice."""
PathLike = str | os.PathLike[str]


def title(entry: Entry) -> str:
    return storage.quoted(entry.get("kernel", entry.get("operation", entry.get("choice"))))


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Blames an entry for whatever goes wrong while it is interpreted."""
    try:
        yield
    except TilekitError as error:
        raise TilekitError(f"Entry `{title(entry)}` cannot be used. {error}") from error
    except Exception as error:  # a hand can put anything anywhere
        raise TilekitError(
            f"Entry `{title(entry)}` is damaged ({storage.quoted(error)}). Save the manifest again."
        ) from error


def candidates(entry: Entry) -> list[Specialization]:
    """One for each kernel that the entry may mean. Only a factory's kernels are several."""
    with naming(entry):
        families = names.find_families(entry["kernel"], entry.get("closure"))
        return [family.get(stored_keys.decode(entry["key"], family)) for family in families]


def is_kernel(entry: Entry) -> bool:
    return "operation" not in entry and "choice" not in entry


def chosen(entries: Iterable[Entry]) -> list[tuple[TuningKey, choices.Choice]]:
    found = []
    for entry in entries:
        with naming(entry):
            found += [choices.parse(entry)] if "choice" in entry else []
    return found


def calls(entry: Entry) -> list[tuple[Operation, range]]:
    with naming(entry):
        operation, spans = usage.decode(entry)
        for span in spans[-1:]:  # planning shows whether the arguments make sense
            operation.specializations(None, span[-1:])
    return [(operation, span) for span in spans]


def used(kernels: Iterable[Any] | None = None) -> list[Entry]:
    families, entries = [], []
    if kernels is None:
        living = list(Family.living.values())
        families = [f for f in living if not str(f.function.__module__).startswith("tilekit.")]
        entries = [usage.encode(op, set(ts)) for op, ts in recorded.copy().items()]
    spaces: list[Any] = []
    for own in kernels or ():
        if isinstance(own, TunedFunction):
            spaces.append(space := tuner_of(own).space)
            families += [
                kernel_of(k).family for k in space.reachable() if isinstance(k, TileKernel)
            ]
        else:
            families.append(kernel_of(own, "`kernels` holds").family)
    for family in dict.fromkeys(families):
        reference = names.reference(family)
        for key in list(family.ready):
            optional = {"optional": True} if key in family.optional else {}
            entries.append({**reference, "key": stored_keys.encode(key), **optional})
    return entries + choices.rows(
        None if kernels is None else [name_of(own.function) for own in (*families, *spaces)]
    )


def save_manifest(path: PathLike, kernels: Iterable[Any] | None = None) -> int:
    """Writes what has been compiled so far, by default for every kernel. Counts the entries."""
    return write(path, used(kernels))


def write(path: PathLike, entries: Iterable[Entry]) -> int:
    return storage.save_entries(Path(path), entries, FORMAT)


def read(path: PathLike) -> list[Entry]:
    with storage.reading(path, FORMAT):
        return entries_of(storage.versioned(json.loads(Path(path).read_bytes()), path, FORMAT))


def entries_of(document: dict[str, Any]) -> list[Entry]:
    """The entries of a manifest or a bundle of any version, as the newest has them."""
    entries = [{**entry} for entry in document["entries"]]
    if document["version"] == 1:
        entries = _from_version_1(entries)
    for entry in entries if document["version"] <= 2 else ():
        with naming(entry):
            entry |= {"arguments": version2_moe.arguments(entry)} if "operation" in entry else {}
    return entries


def _from_version_1(entries: list[Entry]) -> list[Entry]:
    own, library = [], []
    for entry in entries:
        with naming(entry):
            if version1_moe.is_library_kernel(entry["kernel"]):
                library.append(version1_moe.read(entry["key"]))
            elif not entry["kernel"].startswith("tilekit.doctor:"):
                own.append({"kernel": entry["kernel"], "key": entry["key"]})
    return own + version1_moe.operations(library)
