"""Multiplies by 16-bit copies of narrow weights, which it makes a few experts at a time."""

import math
from collections.abc import Iterator

from ...ops.plan import Named, Spec
from ..formats import Dense, Stack
from ..kernels import routing
from .routed import RoutedPlan

MOST_WEIGHTS = (256 << 20) - 1
"""All that a call widens shares one workspace, which stays under 512 MiB."""
_FEW_EXPERTS = 8
"""Where a window has room for fewer, a forward pass gains only from twice the rows."""


def _room(stack: Stack) -> int:
    """The most experts that a window can hold."""
    return MOST_WEIGHTS // math.prod(stack.shape[1:])


def pays(plan: RoutedPlan, stack: Stack) -> bool:
    rows, room = stack.format.least_widened_rows, _room(stack)
    factor = 2 if room < _FEW_EXPERTS and not stack.is_reversed else 1
    return rows is not None and room > 0 and plan.sorting.routes > factor * rows * plan.experts


def windows(plan: RoutedPlan, stack: Stack, dtype: str) -> Iterator[tuple[Stack, Named | None]]:
    """Launches the widening of some experts, and gives them with their window, until all are.

    Where widening does not pay, it gives the stack as it is.
    """
    if not pays(plan, stack):
        yield stack, None
        return
    stored = stack.reversed() if stack.is_reversed else stack
    experts, *matrix = stored.shape
    size = -(-experts // -(-experts // _room(stack)))
    wide = Stack(f"widened {stack.name}", Dense.name, Spec((size, *matrix), dtype))
    out = plan.overlay(f"{wide.name} as written", dtype, *wide.shape)
    plan.overlay(wide.name, dtype, *wide.shape)  # which the GEMM sees in a shape of its own
    for first in range(0, experts, size):
        end, window = min(first + size, experts), None
        if size < experts:
            window = plan.workspace("window", "int32", 4)
            bounds = first, end, experts
            plan.launch(routing.find_window, (1,), Named("owners"), window, *bounds, early=False)
        stored.format.widen(plan, stored, out, range(first, end))
        yield wide.reversed() if stack.is_reversed else wide, window
