"""Reads Tile IR bytecode."""

from .decoder import decode

__all__ = ["decode"]
