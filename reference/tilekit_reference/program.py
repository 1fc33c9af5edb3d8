"""A kernel's bytecode, decoded and planned once, to run any number of times."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .bytecode import decode
from .errors import BytecodeError, KernelError
from .group import Grid, Launch
from .memory.space import Buffer, Memory
from .observer import Observer
from .plan import Plan
from .scheduler import Scheduler
from .verify import verify

Argument = Buffer | tuple[str, Sequence[Buffer]] | bool | int | float
"""An array, a named list of arrays, or a scalar."""

# Once glibc has freed a block this large, it stops returning a batch's temporaries to the system
# and faulting them in again, which makes an elementwise kernel four times slower.
np.empty(30 << 20, np.uint8)


class Program:
    def __init__(self, bytecode: bytes, name: str | None = None) -> None:
        self._bytecode = bytecode
        function = decode(bytecode)
        self.name = name or function.name
        try:
            verify(function)
            self._plan = Plan(function, observed=False)
        except (LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
            message = f"The bytecode is damaged: its ops do not fit together ({error!r})."
            raise BytecodeError(f"{message} Export it again.") from error
        self.written = self._plan.written_parameters()
        """Positions, among the flattened parameters, of the pointers that may be written."""

    @cached_property
    def _observed_plan(self) -> Plan:
        return Plan(decode(self._bytecode), observed=True)

    def run(
        self,
        grid: Grid,
        arguments: Sequence[Argument],
        seed: int | None = None,
        observers: Sequence[Observer] = (),
        finite_padding: bool = False,
    ) -> None:
        """Runs every block of the grid, writing the arrays in place."""
        plan = self._observed_plan if observers else self._plan
        launch = Launch(self.name, grid, Memory(), finite_padding)
        numbers, written = self._flatten(arguments, launch.memory)
        values = plan.initial.copy()
        with np.errstate(all="ignore"):
            for parameter, number in zip(plan.parameters, numbers, strict=True):
                values[parameter.slot] = np.array([number], parameter.type.element.dtype)
            for observer in observers:
                observer.start(launch, plan, {buffer.address for buffer in written})
            Scheduler(launch, plan, values, observers).run(seed)
            for observer in observers:
                observer.finish()

    def _flatten(
        self, arguments: Sequence[Argument], memory: Memory
    ) -> tuple[list[float], list[Buffer]]:
        """The parameters in cuTile's calling convention, and the buffers that may be written."""
        numbers: list[float] = []
        written: list[Buffer] = []
        for argument in arguments:
            is_written = len(numbers) in self.written
            if isinstance(argument, Buffer):
                numbers += (memory.add(argument), *argument.shape, *argument.strides)
                written += [argument] * is_written
            elif isinstance(argument, tuple):
                numbers += (memory.add_list(*argument), len(argument[1]))
                written += argument[1] if is_written else ()
            else:
                numbers.append(argument)
        for buffer in written:
            if not buffer.array.flags.writeable:
                raise KernelError(
                    f"Argument `{buffer.name}` is read-only, and kernel {self.name} stores to it."
                    " Pass a writable array, such as a copy."
                )
        memory.protect_all_but(written)
        return numbers, written
