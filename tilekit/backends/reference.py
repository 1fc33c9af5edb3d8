"""The reference backend: launches on the NumPy interpreter."""

import math
import os
from typing import Any

from tilekit_reference import VERSION
from tilekit_reference.interpreter.memory.space import Buffer, Table
from tilekit_reference.interpreter.program import Program
from tilekit_reference.sanitizer import Sanitizer

from ..arrays import HOST, View
from ..core import convention, modes
from ..core.arguments import Arguments, ArrayList, Scalar
from ..core.backend import Backend, Grid, Launch
from ..core.keys import CacheKey
from ..core.specialization import Specialization, Target
from ..support.progress import Progress
from .cuda import staging


class _Code(Program):
    from_cache = False

    def __init__(self, key: CacheKey, bytecode: bytes) -> None:
        super().__init__(bytecode, key.kernel)
        self.key = key


class ReferenceBackend(Backend):
    def __init__(self, architecture: str | None) -> None:
        self.target = Target("reference", architecture)

    def compile(self, specialization: Specialization) -> _Code:
        return _Code(specialization.key, specialization.export(VERSION, self.target.architecture))

    def launch(self, launch: Launch) -> _Code:
        arguments, code = launch.arguments, self._code(launch)
        outputs = convention.outputs(arguments, code.written)
        if arguments.device < 0:
            _run(code, launch.grid, arguments)
        else:
            with staging.copied_to_host(arguments.views, outputs, launch.stream) as copies:
                _run(code, launch.grid, arguments.moved(copies, HOST))
        return code

    def bind(self, launch: Launch) -> None:
        self._code(launch)

    def _code(self, launch: Launch) -> _Code:
        return launch.family.code_for(launch.arguments.key, self.target, self.compile)


def _run(program: Program, grid: Grid, arguments: Arguments) -> None:
    mode = modes.current.get()
    sanitizer = mode.sanitizer
    if sanitizer is None and os.environ.get("TILEKIT_SANITIZE", "0") not in ("", "0"):
        sanitizer = Sanitizer
    # The sanitizer goes last, so that the others have seen an op by the time it raises.
    observers = [make() for make in (*mode.observers, sanitizer) if make]
    parameters = list(map(_interpreted, convention.flatten(arguments.values)))
    with Progress(program.name, math.prod(grid)) as progress:
        program.run(grid, parameters, mode.seed, observers, mode.finite_padding, progress.advance)


def _interpreted(parameter: convention.Parameter) -> Any:
    if isinstance(parameter, View):
        return Buffer(parameter.name, parameter.on_host(), parameter.strides)
    if isinstance(parameter, ArrayList):
        rows = convention.table(parameter)
        return Table(parameter.name, [list(map(_interpreted, row)) for row in rows])
    return parameter.value if isinstance(parameter, Scalar) else parameter
