"""The disk cache of cubins."""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, TilekitError
from ..support import storage

_MAGIC = b"tilekit cache 1\n"
_DIGEST_BYTES = 32
_SUFFIX = ".tkc"
_ENTRY = r"[0-9a-f]{64}\.tkc"
_NOTES = r"[0-9a-f]{64}\.tkn"
_LEFTOVER = r"[0-9a-f]{64}\.tk[cn]\.(lock|[0-9a-f]{12}\.partial)"
_DEFAULT_LIMIT = 1 << 30
_ABANDONED_SECONDS = 3600

Notes = dict[str, Any]
"""What was learnt while compiling, which is no part of an entry's name."""

_directory: Path | None = None
_limit = _DEFAULT_LIMIT
generation = [0]
"""Grows when a cache is enabled, which may hold tuning choices, and with each new choice."""


@dataclass(frozen=True)
class Entry:
    path: Path
    kernel: str
    architecture: str
    size: int
    last_used: float


def enable(path: str | os.PathLike[str], *, max_bytes: int = _DEFAULT_LIMIT) -> Path:
    """Caches in `path`, which keeps its mode. Whoever can write there can run code as you."""
    global _directory, _limit
    if type(max_bytes) is not int or max_bytes < 1:
        raise ArgumentError(f"`max_bytes` is {max_bytes!r}. Pass a positive number of bytes.")
    directory = Path(path).expanduser().absolute()
    if directory.exists() and not directory.is_dir():
        raise ArgumentError(f"`path` {directory} is a file. Pass a directory.")
    with _optional_writes(directory):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    _directory, _limit = directory, max_bytes
    generation[0] += 1
    return directory


def enable_default(*, max_bytes: int = _DEFAULT_LIMIT) -> Path:
    """Caches in a directory that only this user can write, or raises if there is none."""
    directory = default_directory()
    cure = "Set XDG_CACHE_HOME to a directory of your own, or call jit_cache.enable(path)."
    try:
        for level in (*reversed(directory.parents), directory):
            if not level.exists():
                level.mkdir(0o700, exist_ok=True)
        directory = directory.resolve()
        problem = exposure(directory)
        if not problem and stat.S_IMODE(directory.stat().st_mode) & 0o077:
            directory.chmod(0o700)
    except OSError as error:
        raise TilekitError(f"Cannot create the cache in {directory}: {error}. {cure}") from None
    if problem:
        raise TilekitError(f"Refusing to cache executable code in {directory}: {problem}. {cure}")
    return enable(directory, max_bytes=max_bytes)


def disable() -> None:
    global _directory
    _directory = None


def directory() -> Path | None:
    """Where the cache is, or None while it is off."""
    return _directory


def entries(path: str | os.PathLike[str] | None = None) -> list[Entry]:
    """The intact entries of a cache, by default the enabled one, least recently used first."""
    found = []
    for file, status in _files(Path(path) if path else _directory, _ENTRY):
        if stored := _read(file):
            names = stored[0]["kernel"], stored[0]["architecture"]
            found.append(Entry(file, *names, status.st_size, status.st_mtime))
    return found


def clear(path: str | os.PathLike[str] | None = None) -> int:
    """Removes a cache's own files and no others. Returns the number of entries removed."""
    files = [
        file
        for file, _ in _files(Path(path) if path else _directory, f"{_ENTRY}|{_NOTES}|{_LEFTOVER}")
    ]
    for file in files:
        file.unlink(missing_ok=True)
    return sum(file.suffix == _SUFFIX for file in files)


def default_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.join(os.path.expanduser("~"), ".cache")
    if not os.path.isabs(base):
        raise TilekitError("This user has no home. Set XDG_CACHE_HOME to a private directory.")
    return Path(base, "tilekit")


def exposure(directory: Path) -> str | None:
    """How another user could put files there."""
    for level in (directory, *directory.parents):
        status, own = level.stat(), level == directory
        if status.st_uid not in ((os.geteuid(),) if own else (os.geteuid(), 0)):
            return f"{level} is owned by another user (uid {status.st_uid})"
        # In a sticky parent, such as /tmp, nobody can replace what is ours.
        foreign_group = own or status.st_gid != os.getegid()
        writable = status.st_mode & (stat.S_IWOTH | stat.S_IWGRP * foreign_group)
        if writable and (own or not status.st_mode & stat.S_ISVTX):
            return f"{level} is writable by others (mode {stat.S_IMODE(status.st_mode):o})"
    return None if directory.is_dir() else "it is a file"


def _files(directory: Path | None, pattern: str) -> list[tuple[Path, os.stat_result]]:
    files = []
    for file in directory.glob("*") if directory else ():
        with contextlib.suppress(OSError):  # another process may be evicting
            if re.fullmatch(pattern, file.name) and file.is_file():
                files.append((file, file.stat()))
    return sorted(files, key=lambda entry: entry[1].st_mtime_ns)


@contextlib.contextmanager
def _optional_writes(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"tilekit cannot write to its cache in {directory}: {error.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _checksum(file: Path, body: bytes) -> bytes:
    """Covers the name too, so that an entry is worthless under another key."""
    return hashlib.sha256(file.name.encode() + body).digest()


def _read(file: Path) -> tuple[dict[str, Any], bytes] | None:
    try:
        data = file.read_bytes()
    except OSError:
        return None
    body = data[len(_MAGIC) + _DIGEST_BYTES :]
    if data != _MAGIC + _checksum(file, body) + body:
        return None
    header, _, cubin = body.partition(b"\n")
    return json.loads(header), cubin


def fetch(
    bytecode: bytes, facts: dict[str, Any], compile: Callable[[], tuple[Notes, bytes]]
) -> tuple[Notes, bytes, bool]:
    """The cubin with its notes, and whether it had to be compiled. An entry may lack any note."""
    if (directory := _directory) is None:
        return *compile(), True
    file = directory / (hashlib.sha256(_line(facts) + bytecode).hexdigest() + _SUFFIX)
    if not (stored := _read(file)):
        with storage.locked(file):
            if not (stored := _read(file)):
                notes, cubin = compile()
                _write(file, facts | notes, cubin)
                return notes, cubin, True
    with contextlib.suppress(OSError):
        os.utime(file)
    return *stored, False


def read_notes(digest: str) -> Notes:
    """Notes that go with no cubin. Empty if there are none."""
    stored = _directory and _read(_directory / f"{digest}.tkn")
    return stored[0] if stored else {}


def update_notes(digest: str, updated: Callable[[Notes], Notes]) -> None:
    if directory := _directory:
        with storage.locked(file := directory / f"{digest}.tkn"):
            _write(file, updated(read_notes(digest)), b"")


def _write(file: Path, notes: Notes, cubin: bytes) -> None:
    with _optional_writes(file.parent):
        body = _line(notes) + cubin
        storage.write_atomically(file, _MAGIC + _checksum(file, body) + body)
        _evict(file.parent)


def _line(facts: dict[str, Any]) -> bytes:
    return json.dumps(facts, sort_keys=True).encode() + b"\n"


def _evict(directory: Path) -> None:
    files = _files(directory, f"{_ENTRY}|{_NOTES}")
    excess = sum(status.st_size for _, status in files) - _limit
    for file, status in files:
        if excess > 0:
            file.unlink(missing_ok=True)
        excess -= status.st_size
    for file, status in _files(directory, _LEFTOVER):  # left by killed processes
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            file.unlink(missing_ok=True)
