"""What each op computes. Importing this package fills the tables."""

from . import access, blocks, casts, floating, integer, matmul, printing, reduce, shape
from .table import GROUPED, PURE, expand

__all__ = [
    "GROUPED", "PURE", "access", "blocks", "casts", "expand", "floating", "integer", "matmul",
    "printing", "reduce", "shape",
]  # fmt: skip
