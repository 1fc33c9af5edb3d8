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
        return bool(re.match(format.signature, file.read(_ENOUGH_TO_RECOGNISE), re.DOTALL))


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
            f"{path} is no intact {format.name} ({error!r}). Make it again."
        ) from None


def versioned(document: Any, path: object, format: Format) -> Any:
    if document["format"] != format.name:
        raise ValueError(f"its format is {document['format']}")
    if document["version"] not in range(1, format.version + 1):
        raise TilekitError(
            f"{path} is a {format.name} of version {document['version']}, and this tilekit reads"
            f" up to version {format.version}. Upgrade tilekit."
        )
    return document


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other processes where that is possible. A lock only saves duplicate work."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(file := held.enter_context(path.open("ab")), fcntl.LOCK_EX)
                # Closing would not unlock it while a forked child has the descriptor.
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)
                held.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
