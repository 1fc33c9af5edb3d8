"""The persistent cache of compiled kernels. It stores executable code, so it is opt-in."""

from .compiler.cache import Entry, clear, directory, disable, enable, enable_default, entries

__all__ = ["Entry", "clear", "directory", "disable", "enable", "enable_default", "entries"]
