"""Tile IR: its bytecode, types, verifier, control flow and effects. It needs no interpreter."""

from .nodes import TOKEN, Frame, Function, Location, Op, Region, TensorView, Tile, TileView, Value

__all__ = [
    "TOKEN", "Frame", "Function", "Location", "Op", "Region", "TensorView", "Tile", "TileView",
    "Value",
]  # fmt: skip
