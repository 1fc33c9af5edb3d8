"""A NumPy interpreter for Tile IR bytecode. It is tilekit's reference backend, and private to it."""

from .bytecode import VERSION
from .memory.space import Buffer
from .program import Program

__all__ = ["VERSION", "Buffer", "Program"]
