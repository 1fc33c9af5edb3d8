"""Launches on the reference backend."""

import os

from tilekit_reference.memory.space import Buffer
from tilekit_reference.program import Argument
from tilekit_reference.sanitizer import Sanitizer

from . import modes
from .arguments import Arguments, ArrayList, Scalar
from .arrays import HOST, View
from .gpu import staging, streams
from .specialization import Family


def launch(
    family: Family, grid: tuple[int, int, int], stream: streams.Stream | None, arguments: Arguments
) -> None:
    mode = modes.current.get()
    target = "reference", mode.target
    program = family.for_launch(arguments.key, target).built[target]
    sanitizer = mode.sanitizer
    if sanitizer is None and os.environ.get("TILEKIT_SANITIZE", "0") not in ("", "0"):
        sanitizer = Sanitizer
    # The sanitizer goes last, so that the others have seen an op by the time it raises.
    observers = [make() for make in (*mode.observers, sanitizer) if make]

    if arguments.device < 0:
        program.run(grid, _flatten(arguments), mode.seed, observers, mode.finite_padding)
        return
    with staging.copied_to_host(arguments, stream, program.written) as copies:
        program.run(
            grid, _flatten(arguments.moved(copies, HOST)), mode.seed, observers, mode.finite_padding
        )


def _flatten(arguments: Arguments) -> list[Argument]:
    def buffer(view: View) -> Buffer:
        return Buffer(view.name, view.on_host(), view.strides)

    flat: list[Argument] = []
    for value in arguments.values:
        if isinstance(value, Scalar):
            flat.append(value.value)
        elif isinstance(value, ArrayList):
            flat.append((value.name, [buffer(view) for view in value.views]))
        else:
            flat.append(buffer(value))
    return flat
