"""The configurations that tuning chose, by GPU: in memory, in the cache, and in a file."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..compiler import cache
from ..support import storage
from ..support.locks import fork_safe_lock
from .space import TuningKey

FORMAT = storage.Format("tilekit choices", 1, (".json",), rb'\s*\{.*"tilekit choices"')


class Choice(NamedTuple):
    gpu: str
    architecture: str
    config: str
    """A variant's label."""


_known: dict[TuningKey, dict[str, Choice]] = {}
tuning = fork_safe_lock()
"""One search or measurement runs at a time, or each would disturb the other."""
generation = cache.generation


def remember(tuning_key: TuningKey, choice: Choice) -> None:
    if _known.setdefault(tuning_key, {}).get(choice.gpu) != choice:
        _known[tuning_key][choice.gpu] = choice
        generation[0] += 1


def _cache_name(tuning_key: TuningKey, source: str) -> str:
    """A cached choice is dropped with an edit of the kernel, as cached code is."""
    return hashlib.sha256(json.dumps([tuning_key, source]).encode()).hexdigest()


def _cached(tuning_key: TuningKey, source: str) -> dict[str, Choice]:
    rows = cache.read_notes(_cache_name(tuning_key, source)).get("choices", [])
    return {row[0]: Choice(*row) for row in rows}


def lookup(tuning_key: TuningKey, source: str) -> list[Choice]:
    """One for each GPU that has one."""
    for gpu, choice in _cached(tuning_key, source).items():
        if gpu not in _known.get(tuning_key, ()):
            remember(tuning_key, choice)
    return list(_known.get(tuning_key, {}).values())


def keep(tuning_key: TuningKey, source: str, choice: Choice) -> None:
    remember(tuning_key, choice)

    def updated(notes: cache.Notes) -> cache.Notes:
        others = (row for row in notes.get("choices", []) if row[0] != choice.gpu)
        return {"choices": [*others, choice]}

    cache.update_notes(_cache_name(tuning_key, source), updated)


def row(tuning_key: TuningKey, choice: Choice) -> dict[str, Any]:
    return {
        "choice": tuning_key.kernel,
        "key": tuning_key.key,
        "space": tuning_key.space,
        **choice._asdict(),
    }


def rows(kernels: Iterable[str] | None = None) -> list[dict[str, Any]]:
    """Every choice, or those of the kernels with these names, as JSON."""
    wanted = None if kernels is None else set(kernels)
    return [
        row(tuning_key, choice)
        for tuning_key, by_gpu in _known.copy().items()
        if wanted is None or tuning_key.kernel.partition(" ")[0] in wanted
        for choice in by_gpu.values()
    ]


def parse(row: dict[str, Any]) -> tuple[TuningKey, Choice]:
    fields = [row[name] for name in ("choice", "key", "space", *Choice._fields)]
    if not all(isinstance(field, str) for field in fields):
        raise ValueError(f"{row} holds something other than text")
    return TuningKey(*fields[:3]), Choice(*fields[3:])


def _read(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    with storage.reading(path, FORMAT):
        entries = storage.versioned(json.loads(Path(path).read_bytes()), path, FORMAT)["entries"]
        return [row for row in entries if parse(row)]


def load_choices(path: str | os.PathLike[str]) -> int:
    """Makes a file's choices this process's. Returns their number."""
    for row in (entries := _read(path)):
        remember(*parse(row))
    return len(entries)


def save_choices(path: str | os.PathLike[str]) -> int:
    """Adds this process's choices to a file, which keeps its others. Returns their total."""
    return add_to_file(path, rows())


def add_to_file(path: str | os.PathLike[str], new: list[dict[str, Any]]) -> int:
    # A caller may hold a lock of its own, under the usual name.
    with storage.locked(path := Path(path), ".tilekit-lock"):
        earlier = _read(path) if storage.holds(path, FORMAT) else []
        merged = {(parse(row)[0], row["gpu"]): row for row in (*earlier, *new)}
        return storage.save_entries(path, merged.values(), FORMAT)
