"""The source text that a function was imported from, even if its file has been edited since."""

import inspect
import linecache
import os
import time
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from ..errors import TilekitError

_STARTED = time.time()
_seen: dict[str, list[list[str]]] = {}
"""For each file, the lines of every version of it that was read."""


def remember(function: Any) -> list[str]:
    """Reads the function's file as it is now."""
    linecache.checkcache(file := function.__code__.co_filename)
    if (lines := linecache.getlines(file, function.__globals__)) not in _seen.setdefault(file, []):
        _seen[file].append(lines)
    return lines


def find(function: Any) -> tuple[list[str], int]:
    """As `inspect.findsource`."""
    code = function.__code__
    remember(function)
    if not _may_have_changed(code.co_filename):
        return inspect.findsource(function)
    for lines in reversed(_seen[code.co_filename]):
        if code in _functions_in("".join(lines)):
            return lines, code.co_firstlineno - 1
    raise TilekitError(
        f"{code.co_filename} has changed since {function.__name__} was imported from it, and"
        " cuTile compiles from source. Reload that module, or restart the program."
    )


def _may_have_changed(file: str) -> bool:
    try:
        return os.stat(file).st_ctime >= _STARTED
    except OSError:  # a notebook's cell, which never changes
        return False


@lru_cache(16)
def _functions_in(source: str) -> list[CodeType]:
    def nested(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from (constant, *nested(constant))

    try:
        return list(nested(compile(source, "", "exec", dont_inherit=True)))
    except SyntaxError:  # it was saved half way through an edit
        return []
