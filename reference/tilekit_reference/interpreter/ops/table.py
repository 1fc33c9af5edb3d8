"""The op tables. An entry takes an Op, once, and returns the function that executes it.

A tile is an array with a leading batch axis: one entry for each block of the running group, or a
single entry that they share. Any other axis may have length 1 as well, which stands for a
broadcast that nothing has needed to carry out. No function changes its operands.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import Op
from ...ir.elements import Array

Execute = Callable[..., Any]
Builder = Callable[[Op], Execute]

PURE: dict[str, Builder] = {}
"""Functions of their operands alone. They never raise: a bad operand gives a garbage result."""
GROUPED: dict[str, Builder] = {}
"""Functions that take the running group first."""


def _registrar(table: dict[str, Builder]) -> Callable[..., Callable[[Builder], Builder]]:
    def names(*op_names: str) -> Callable[[Builder], Builder]:
        def register(builder: Builder) -> Builder:
            table.update(dict.fromkeys(op_names, builder))
            return builder

        return register

    return names


pure, grouped = _registrar(PURE), _registrar(GROUPED)


def expand(tile: Array, shape: tuple[int, ...]) -> Array:
    """The tile with every axis but the batch at its full length."""
    return tile if tile.shape[1:] == shape else np.broadcast_to(tile, (len(tile), *shape))
