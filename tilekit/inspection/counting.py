"""Has the reference backend count a launch's work, on copies of its arrays."""

from tilekit_reference.interpreter.cost import Meter
from tilekit_reference.interpreter.group import Launch

from ..arrays import HOST, Stream
from ..backends import reference
from ..backends.cuda import staging
from ..core.arguments import Arguments
from ..core.backend import Grid
from .cost import Cost, LineCost
from .gpus import Gpu


def count(
    bytecode: bytes, grid: Grid, arguments: Arguments, stream: Stream | None, gpu: Gpu | None
) -> Cost:
    copies = staging.host_copies(arguments.views, stream)
    key = arguments.key
    meter = Meter(bytecode, key.kernel, may_alias=any(s["overlaps"] for s in key.strides.values()))
    if 0 not in grid:
        run = Launch(key.kernel, grid, None, "zero", quiet=True)
        reference.interpret(meter, run, arguments.moved(copies, HOST), [lambda: meter])
    lines = [
        LineCost(file, line, counts["flops"], counts["read"], counts["written"])
        for (file, line), counts in sorted(meter.lines.items())
    ]
    return Cost(lines, meter.distinct("read"), meter.distinct("written"), meter.flops, gpu)
