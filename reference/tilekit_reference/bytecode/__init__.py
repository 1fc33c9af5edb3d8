"""Reads Tile IR bytecode."""

from .decoder import VERSION, decode

__all__ = ["VERSION", "decode"]
