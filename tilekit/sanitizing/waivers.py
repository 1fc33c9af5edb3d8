"""Findings that a project accepts: by a comment on a line, or by kernel in pyproject.toml."""

import contextlib
import io
import linecache
import re
import tokenize
import tomllib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from tilekit_reference.ir import Location
from tilekit_reference.sanitizer import KINDS

from ..errors import ArgumentError

BY_COMMENT, BY_PROJECT = "by comment", "in pyproject.toml"
_COMMENT = re.compile(r"#\s*tilekit:\s*allow\[([^\]]*)\]")
_CHOICES = f"Choose from {', '.join(KINDS)}."


class Waivers:
    """Reads the nearest pyproject.toml with a [tool.tilekit] table, above each folder in turn."""

    def __init__(self, *folders: Path) -> None:
        tables = (_table(*found) for folder in folders or [Path()] for found in _projects(folder))
        self._by_kernel = next((table for table in tables if table is not None), {})

    def source(self, kind: str, kernel: str, *locations: Location | None) -> str | None:
        """Where a finding is waived, if it is. Any line that the finding shows can waive it."""
        for frame in (frame for location in locations for frame in location or ()):
            source = "".join(linecache.getlines(frame.file))
            if "tilekit:" in source and kind in _comments(frame.file, source).get(frame.line, ()):
                return BY_COMMENT
        allowed = (kinds for name, kinds in self._by_kernel.items() if fnmatchcase(kernel, name))
        return BY_PROJECT if any(kind in kinds for kinds in allowed) else None


def _projects(folder: Path) -> Iterator[tuple[Path, bytes]]:
    with contextlib.suppress(OSError):  # the folder is gone, or those above it are closed to us
        for above in (start := folder.absolute(), *start.parents):
            if (file := above / "pyproject.toml").is_file():
                yield file, file.read_bytes()


@lru_cache(16)
def _table(path: Path, data: bytes) -> dict[str, list[str]] | None:
    if b"tilekit" not in data:
        return None
    try:
        settings = tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("tilekit")
    except ValueError as error:
        raise ArgumentError(f"Cannot read waivers from {path}: {error}. Mend the file.") from None
    if settings is None:
        return None
    example = 'Write lines such as `my_kernel = ["race"]` under [tool.tilekit.allow].'
    if not isinstance(settings, dict) or settings.keys() - {"allow"}:
        raise ArgumentError(f"[tool.tilekit] in {path} may hold only `allow`. {example}")
    if not isinstance(table := settings.get("allow", {}), dict):
        raise ArgumentError(f"`tool.tilekit.allow` in {path} is no table. {example}")
    for kernel, kinds in table.items():
        if not isinstance(kinds, list):
            raise ArgumentError(f"The waiver of `{kernel}` in {path} is no list. {example}")
        if unknown := [kind for kind in kinds if kind not in list(KINDS)]:
            raise ArgumentError(
                f"The waiver of `{kernel}` in {path} names {unknown[0]!r}, which is no kind of"
                f" finding. {_CHOICES}"
            )
    return table


@lru_cache(64)
def _comments(file: str, source: str) -> dict[int, set[str]]:
    """The kinds waived on each line. A statement that is wrapped counts as one line."""
    waived: dict[int, set[str]] = defaultdict(set)
    start, kinds = None, set[str]()
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # a notebook's magics, say
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            line = token.start[0]
            if token.type == tokenize.COMMENT:
                named = {k.strip() for ks in _COMMENT.findall(token.string) for k in ks.split(",")}
                if unknown := named - KINDS.keys():
                    message = f"allow[{min(unknown)}] names no kind of finding. {_CHOICES}"
                    warnings.warn_explicit(message, RuntimeWarning, file, line)
                elif named and start is None:
                    message = "This waiver has no effect. Put it at the end of the line it is for."
                    warnings.warn_explicit(message, RuntimeWarning, file, line)
                kinds |= named if start else set()
            elif token.type == tokenize.NEWLINE:
                for own in range(start or line, line + 1) if kinds else ():
                    waived[own] |= kinds
                start, kinds = None, set()
            elif token.string.strip():
                start = start or line
    return waived
