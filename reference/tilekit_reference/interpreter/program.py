"""A kernel's bytecode, decoded and planned once, to run any number of times."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..errors import BytecodeError
from ..ir.bytecode import decode
from ..ir.effects import Effects
from ..ir.verify import verify
from .group import Launch
from .memory.space import Buffer, Table
from .observer import Observer
from .plan import Plan
from .scheduler import Scheduler

Parameter = Buffer | Table | bool | int | float
"""What the kernel receives: a pointer to an array or to a list's table, or a number."""


@cache
def _keep_temporaries_mapped() -> None:
    """Once glibc has freed a block this large, it stops returning each batch's temporaries to the
    system and faulting them in again, which makes an elementwise kernel four times slower."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(30 << 20)))


class Program:
    def __init__(self, bytecode: bytes, name: str | None = None) -> None:
        self._bytecode = bytecode
        function = decode(bytecode)
        self.name = name or function.name
        try:
            verify(function)
            self.written = Effects.of(function).written
            """Positions of the pointer parameters that may be written."""
            self._plans = {(False, False): Plan(function, observed=False)}
        except (LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
            message = f"The bytecode is damaged: its ops do not fit together ({error!r})."
            raise BytecodeError(f"{message} Export it again.") from error

    def _plan(self, observed: bool, exact_mma: bool) -> Plan:
        if (observed, exact_mma) not in self._plans:
            self._plans[observed, exact_mma] = Plan(decode(self._bytecode), observed, exact_mma)
        return self._plans[observed, exact_mma]

    def run(
        self,
        launch: Launch,
        parameters: Sequence[Parameter],
        observers: Sequence[Observer] = (),
        on_finished: Callable[[int], None] = lambda blocks: None,
    ) -> None:
        """Runs every block of the grid, writing the arrays in place."""
        plan = self._plan(bool(observers), launch.exact_mma)
        launch.trail.flow = plan.flow
        launch.needs_unused_results = any(o.looks_at_unused_results for o in observers)
        numbers = [p if type(p) is int else launch.memory.word(p) for p in parameters]
        written = [buffer for position in self.written for buffer in _arrays(parameters[position])]
        launch.memory.protect_all_but(written)
        if math.prod(launch.grid) > plan.batch:
            _keep_temporaries_mapped()
        values = plan.initial.copy()
        with np.errstate(all="ignore"):
            for parameter, number in zip(plan.parameters, numbers, strict=True):
                values[parameter.slot] = np.array([number], parameter.type.element.dtype)
            for observer in observers:
                observer.start(launch, plan, {buffer.address for buffer in written})
            Scheduler(launch, plan, values, observers, on_finished).run()
            for observer in observers:
                observer.finish()


def _arrays(pointer: Parameter) -> list[Buffer]:
    words = (
        [word for row in pointer.rows for word in row] if isinstance(pointer, Table) else [pointer]
    )
    return [word for word in words if isinstance(word, Buffer)]
