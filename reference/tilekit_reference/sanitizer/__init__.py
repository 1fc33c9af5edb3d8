"""Finds the bugs that a GPU hides: bad addresses, undefined values, races and overflow."""

from .findings import KINDS, Finding, Judge, SanitizerError
from .watcher import Sanitizer

__all__ = ["KINDS", "Finding", "Judge", "Sanitizer", "SanitizerError"]
