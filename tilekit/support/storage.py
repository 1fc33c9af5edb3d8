"""Stored files: written safely when processes race or die, and read with clear errors."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ArgumentError, TilekitError
from . import caller

_ENOUGH_TO_RECOGNISE = 1 << 24
_LONGEST_QUOTE = 300


class Format(NamedTuple):
    """A kind of file that tilekit saves where its user says."""

    name: str
    version: int
    """The newest, which is the one written. Every older one is read."""
    suffixes: tuple[str, ...]
    signature: bytes
    """A pattern that matches the start of such a file."""


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def holds(path: Path, format: Format) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_ENOUGH_TO_RECOGNISE)
    if (encoding := json.detect_encoding(start)) != "utf-8":  # as json.loads would read it
        start = start.decode(encoding, "replace").encode()
    return bool(re.match(format.signature, start, re.DOTALL))


def _is_foreign(path: Path, format: Format) -> bool:
    return path.is_file() and path.stat().st_size > 0 and not holds(path, format)


def check_destination(path: Path, format: Format) -> None:
    """Refuses a path that is more likely a slip than a choice, such as the user's script."""
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise ArgumentError(f"Cannot write {path}. Name a file in a folder that exists.")
    if path.suffix not in format.suffixes and _is_foreign(path, format):
        raise ArgumentError(
            f"{path} exists and is no {format.name}, so it was left alone. Name another file, such"
            f" as one that ends in {format.suffixes[0]}."
        )


def save(path: Path, data: bytes, format: Format) -> None:
    """Writes through a symlink, and keeps a copy of any file there that is not tilekit's."""
    try:
        check_destination(path, format)
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(data)
            return
        if _is_foreign(target := path.resolve(), format):
            kept = shutil.copy2(target, f"{target}.{os.urandom(3).hex()}.bak")
            caller.warn(f"{path} was no {format.name}. What it held is now in {kept}.")
        write_atomically(target, data)
    except OSError as error:
        raise TilekitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def save_entries(path: Path, entries: Iterable[Any], format: Format) -> int:
    """As JSON with one entry to a line, sorted, so that it diffs well. Returns their number."""
    rows = sorted(set(map(json.dumps, entries)))
    head = f'{{"format": "{format.name}", "version": {format.version}, "entries": [\n'
    save(path, (head + ",\n".join(rows) + "\n]}\n").encode(), format)
    return len(rows)


@contextlib.contextmanager
def reading(path: object, format: Format) -> Iterator[None]:
    """Explains whatever goes wrong while a stored file is parsed."""
    try:
        yield
    except OSError as error:
        raise TilekitError(f"Cannot read the {format.name} {path}: {error}.") from None
    except TilekitError:
        raise
    except Exception as error:  # each parser has errors of its own
        raise TilekitError(
            f"{path} is no intact {format.name} ({quoted(error)}). Make it again."
        ) from None


def quoted(value: object) -> str:
    """For a message about a stored file, any part of which may be huge."""
    text = f"{type(value).__name__}: {value}" if isinstance(value, Exception) else str(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def versioned(document: Any, path: object, format: Format) -> Any:
    if document["format"] != format.name:
        raise ValueError(f"its format is {document['format']}")
    if document["version"] not in range(1, format.version + 1):
        raise TilekitError(
            f"{path} is a {format.name} of version {quoted(document['version'])}, and this tilekit"
            f" reads up to version {format.version}. Upgrade tilekit."
        )
    return document


@contextlib.contextmanager
def locked(path: Path, suffix: str = ".lock") -> Iterator[None]:
    """Excludes other threads and processes from a file, wherever a lock can be made beside it."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            while not _acquire(Path(f"{path.resolve()}{suffix}"), held):
                held.close()
        yield


def _acquire(lock: Path, held: contextlib.ExitStack) -> bool:
    """False if the last holder has removed this lock, so that a newcomer may hold another."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file := held.enter_context(lock.open("ab")), fcntl.LOCK_EX)
        # Closing would not unlock it while a forked child has the descriptor.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        try:
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                return False
        except FileNotFoundError:
            return False
        held.callback(_remove, lock)
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
