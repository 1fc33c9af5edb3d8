"""Warnings that point at the user's line."""

import os
import sys
import warnings
from pathlib import Path

from .. import symbolic

_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_GENERATED = "<string>"
"""Such as the __init__ of a dataclass."""


def warn(message: str, *, every_time: bool = False) -> None:
    if symbolic.is_recording():
        raise symbolic.UntraceableError("A trace would not warn.")
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, _GENERATED)):
        frame, level = frame.f_back, level + 1
    if every_time:  # with no registry, nothing hides a repeat
        warnings.warn_explicit(message, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)
    else:
        warnings.warn(message, RuntimeWarning, stacklevel=level)
