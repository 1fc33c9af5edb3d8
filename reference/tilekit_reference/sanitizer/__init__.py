"""Finds the bugs that a GPU hides: bad addresses, undefined values, races and overflow."""

from .findings import Finding, SanitizerError
from .watcher import Sanitizer

__all__ = ["Finding", "Sanitizer", "SanitizerError"]
