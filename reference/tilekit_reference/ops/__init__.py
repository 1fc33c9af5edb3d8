"""What each op computes. Importing this package fills the tables."""

from . import access, blocks, casts, floating, integer, matmul, printing, reduce, shape
from .table import ELEMENTWISE, GROUPED, PURE, expand

__all__ = [
    "ELEMENTWISE", "GROUPED", "PURE", "access", "blocks", "casts", "expand", "floating", "integer",
    "matmul", "printing", "reduce", "shape",
]  # fmt: skip
