"""The reference backend: launches on the NumPy interpreter."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilekit_reference import VERSION
from tilekit_reference.errors import KernelError
from tilekit_reference.interpreter.group import Launch as Run
from tilekit_reference.interpreter.memory.space import Buffer, Table
from tilekit_reference.interpreter.program import Program

from ..arrays import HOST, View
from ..compiler import frontend
from ..core import convention, modes
from ..core.arguments import Arguments, ArrayList, Scalar
from ..core.backend import Backend, Launch
from ..core.keys import CacheKey
from ..core.specialization import Specialization, Target
from ..errors import ArgumentError
from ..sanitizing import Log, Waivers
from ..support import caller
from ..support.progress import Progress
from .cuda import staging

_latest = threading.local()
"""What this thread's last launch leaves running on its stream, as the sanitizer sees it."""


class _Code(Program):
    from_cache = False

    def __init__(self, key: CacheKey, bytecode: bytes) -> None:
        super().__init__(bytecode, key.kernel)
        self.key = key


class ReferenceBackend(Backend):
    def __init__(self, architecture: str | None) -> None:
        self.target = Target("reference", architecture)

    def compile(self, specialization: Specialization) -> _Code:
        token = frontend.marking_slices.set(True)
        try:
            bytecode = specialization.export(VERSION, self.target.architecture)
        finally:
            frontend.marking_slices.reset(token)
        return _Code(specialization.key, bytecode)

    def launch(self, launch: Launch) -> _Code:
        arguments, code = launch.arguments, self.prepare(launch)
        outputs = convention.outputs(arguments, code.written)
        if arguments.device < 0:
            _run(code, launch, arguments)
        else:
            with staging.copied_to_host(arguments.views, outputs, launch.stream) as copies:
                _run(code, launch, arguments.moved(copies, HOST))
        return code

    def prepare(self, launch: Launch) -> _Code:
        return launch.family.code_for(launch.arguments.key, self.target, self.compile)


def _run(program: Program, launch: Launch, arguments: Arguments) -> None:
    mode = modes.effective()
    sanitizer = mode.sanitizer or (Log(Waivers()).sanitizer() if modes.is_sanitizing() else None)
    padding = mode.padding or ("huge" if mode.finite_padding else "nan")
    orders = range(mode.orders if math.prod(launch.grid) > 1 else 0)
    if mode.exact_mma and mode.target not in (None, mode.exact_mma):
        raise ArgumentError(
            f"exact_mma follows {mode.exact_mma}, and the `target` is {mode.target}. Name the same"
            " architecture for both, or leave the target out."
        )
    untouched = _copied(arguments) if orders else arguments
    new_run = partial(
        Run, program.name, launch.grid, padding=padding, exact_mma=bool(mode.exact_mma)
    )
    stream = launch.stream and launch.stream.handle
    earlier = vars(_latest).pop("unfinished", {}).get(stream, ())
    run = new_run(mode.seed, unfinished=earlier if launch.starts_early else ())
    try:
        # The sanitizer goes last, so that the others have seen an op by the time it raises.
        interpret(program, run, arguments, [*mode.observers, sanitizer])
        _latest.unfinished = {stream: run.trail.unfinished}
        for seed in (seed for seed in orders if seed != mode.seed):
            try:
                interpret(program, new_run(seed, quiet=True), _copied(untouched), [sanitizer])
            except KernelError as error:
                raise type(error)(f"{error}\nThis was under tilekit.schedule({seed}).") from None
    finally:
        for listener in mode.listeners:
            listener(launch.family.function, arguments.key, run.trail)
    for op, reason in run.trail.unmodelled.items():
        caller.warn(
            f"exact_mma cannot promise the GPU's bits for a {op.type} product of kernel"
            f" {program.name}: {reason}.\n{op.location}"
        )


def _copied(arguments: Arguments) -> Arguments:
    return arguments.moved(staging.host_copies(arguments.views), HOST)


def interpret(
    program: Program, run: Run, arguments: Arguments, makers: Sequence[modes.MakeObserver | None]
) -> None:
    flat = convention.flatten(arguments.values)
    parameters = [p if type(p) is int else _interpreted(p) for p in flat]
    with Progress(program.name, math.prod(run.grid)) as progress:
        program.run(run, parameters, [make() for make in makers if make], progress.advance)


def _interpreted(parameter: convention.Parameter) -> Any:
    if isinstance(parameter, View):
        return Buffer(parameter.name, parameter.on_host(), parameter.strides, parameter.array)
    if isinstance(parameter, ArrayList):
        rows = convention.table(parameter)
        return Table(parameter.name, [list(map(_interpreted, row)) for row in rows])
    return parameter.value if isinstance(parameter, Scalar) else parameter
