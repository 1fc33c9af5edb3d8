"""Runs one group of blocks through one basic block. It knows no single op."""

from collections.abc import Sequence

import numpy as np

from ..errors import KernelError
from .group import Group
from .memory.footprint import OutOfBounds
from .observer import Observer
from .plan import Code, Jump


def advance(group: Group, code: Code, observers: Sequence[Observer]) -> list[Group]:
    """Returns the groups that go on: none after a return, two after a divergent branch."""
    _execute(group, code, observers)
    if code.condition is None:
        return [_jump(group, jump) for jump in code.jumps]
    assert code.source is not None
    for observer in observers:
        observer.branch(code.source, group, code.condition)
    condition = group.values[code.condition]
    taken = np.count_nonzero(condition)
    if taken in (0, len(condition)):
        return [_jump(group, code.jumps[not taken])]
    sides = zip((condition, ~condition), code.jumps, strict=True)
    return [_jump(group.subset(np.flatnonzero(lanes), jump.needed), jump) for lanes, jump in sides]


def _execute(group: Group, code: Code, observers: Sequence[Observer]) -> None:
    values = group.values
    try:
        for op, execute, takes_group, fetch, slots, dead in code.steps:
            operands = fetch(values)
            for observer in observers:
                observer.before(op, group, operands)
            results = execute(group, *operands) if takes_group else execute(*operands)
            if len(slots) == 1:
                values[slots[0]] = results
            elif slots:
                for slot, result in zip(slots, results, strict=True):
                    values[slot] = result
            for observer in observers:
                observer.after(op, group, operands, [values[slot] for slot in slots])
            for slot in dead:
                values[slot] = None
    except OutOfBounds as fault:
        buffer = fault.buffer
        message = (
            f"Write out of bounds: index {buffer.index(fault.offset)} of `{buffer.name}`, which"
            f" has shape {buffer.shape}. Mask the write, or leave check_bounds on."
        )
        raise KernelError(group.describe(op, fault.lane, message)) from None


def _jump(group: Group, jump: Jump) -> Group:
    if jump.parameters:
        for plane in group.planes:
            for slot, value in zip(jump.parameters, jump.arguments(plane), strict=True):
                plane[slot] = value
    group.place = jump.target
    return group
