"""Stored files: written safely when processes race or die, and read with clear errors."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import TilekitError


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def save(path: Path, data: bytes) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        raise TilekitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextlib.contextmanager
def reading(path: object, format: str) -> Iterator[None]:
    """Explains whatever goes wrong while a stored file is parsed."""
    try:
        yield
    except OSError as error:
        raise TilekitError(f"Cannot read the {format} {path}: {error}.") from None
    except TilekitError:
        raise
    except Exception as error:  # each parser has errors of its own
        raise TilekitError(f"{path} is no intact {format} ({error!r}). Make it again.") from None


def versioned(document: Any, path: object, format: str, version: int) -> Any:
    if document["format"] != format:
        raise ValueError(f"its format is {document['format']}")
    if document["version"] != version:
        raise TilekitError(
            f"{path} is a {format} of version {document['version']}, and this tilekit reads"
            f" version {version}. Upgrade tilekit."
        )
    return document


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other processes where that is possible. A lock only saves duplicate work."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(held.enter_context(path.open("ab")), fcntl.LOCK_EX)
                held.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
