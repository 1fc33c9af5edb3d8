"""Ops that concern a block as a whole: its place in the grid, its loops and its assertions."""

import numpy as np

from ...errors import KernelError
from ...ir import Op
from ...ir.elements import Array
from ..group import Group
from .table import Execute, grouped


@grouped("get_tile_block_id")
def _block_id(op: Op) -> Execute:
    return Group.coordinates


@grouped("get_num_tile_blocks")
def _grid_size(op: Op) -> Execute:
    return lambda group: np.array(group.launch.grid, np.int32)[:, None]


@grouped("gdc_wait_tko", "gdc_launch_dependents_tko")
def _grid_dependency(op: Op) -> Execute:
    """Launches run one after the other here. Only the sanitizer looks at these."""
    return lambda group: None


@grouped("next_index")
def _next_index(op: Op) -> Execute:
    """The counter of a `for` loop, stopped at its bound so that it cannot wrap."""

    def advance(group: Group, index: Array, stop: Array, step: Array) -> Array:
        if (step.item() if len(step) == 1 else step.min()) <= 0:
            if group.launch.memory.forgiving:
                return np.where(step > 0, np.minimum(index, stop - step) + step, stop)
            lane = int(step.argmin())
            raise KernelError(group.describe(op, lane, f"range() has step {step[lane]}, not > 0"))
        return np.minimum(index, stop - step) + step

    return advance


@grouped("assert")
def _assert(op: Op) -> Execute:
    def check(group: Group, condition: Array) -> None:
        if not condition.all():
            lane = int(np.argwhere(~condition)[0, 0])
            message = f"Assertion failed: {op.attributes['message'] or 'ct.assert_'}"
            raise KernelError(group.describe(op, lane, message))

    return check
