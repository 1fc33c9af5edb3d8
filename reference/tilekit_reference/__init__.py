"""A NumPy interpreter for Tile IR bytecode: tilekit's reference backend, and private to it.

Start reading at `program.Program`. Nothing is imported here, since a GPU server needs none of it.
"""

VERSION = "13.5"
"""The bytecode version that the interpreter runs."""
HIDDEN_FILE_PREFIX = "<tilekit "
"""Frames in files named like this are a caller's scaffolding, which no user should see."""
