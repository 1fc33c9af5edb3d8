"""Tile IR, a NumPy interpreter for it, and a sanitizer. All of it is private to tilekit.

Nothing is imported here, since a GPU server needs `ir` at most.
"""

VERSION = "13.5"
"""The bytecode version that the interpreter runs."""
