"""`kernel[grid].inspect`, and the report that it gives."""

import linecache
from dataclasses import dataclass, field
from functools import cached_property, partial

from tilekit_reference.ir.bytecode import decode
from tilekit_reference.ir.flow import Flow

from .. import driver
from ..arrays import NOWHERE
from ..backends.cuda import cubins
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin
from ..compiler import resources, tileiras
from ..compiler.remarks import Remark
from ..core import modes
from ..core.arguments import Arguments
from ..core.backend import Grid, Launch
from ..core.keys import CacheKey
from ..core.specialization import Family, Specialization
from ..errors import ArgumentError
from . import gpus
from .advice import Advice, Compiled, advise
from .cost import Cost, amount


@dataclass
class Report:
    key: CacheKey
    target: str
    registers: int
    """For each thread, as `stack_bytes` is."""
    stack_bytes: int
    shared_bytes: int
    threads: int
    blocks_per_multiprocessor: int
    advice: list[Advice]
    bytecode: bytes = field(repr=False)
    cubin: bytes = field(repr=False)
    cost: Cost | None = None
    """None if an argument is an ArraySpec."""

    @cached_property
    def tile_ir(self) -> str | None:
        """None without tileirdisasm."""
        return tileiras.find().disassemble("tileirdisasm", self.bytecode)

    @cached_property
    def sass(self) -> str | None:
        """None without nvdisasm."""
        return tileiras.find().disassemble(
            "nvdisasm", self.cubin, "--print-code", "--print-line-info"
        )

    def __str__(self) -> str:
        facts = {
            "registers": f"{self.registers} for each of {self.threads} threads",
            "stack": f"{self.stack_bytes} bytes",
            "shared memory": f"{self.shared_bytes} bytes",
            "blocks that fit": f"{self.blocks_per_multiprocessor} on a multiprocessor",
            **({"work": str(self.cost)} if self.cost else {}),
        }
        lines = [
            f"{self.key.kernel} for {self.target}",
            *(f"  {k:17}{v}" for k, v in facts.items()),
        ]
        if self.cost:
            lines += ["", f"{'line':>6}{'FLOPs':>10}{'read':>10}{'written':>10}"]
        for file, line, *counts in self.cost.lines if self.cost else ():
            cells = (
                amount(n, unit) if n else "" for n, unit in zip(counts, ("", "B", "B"), strict=True)
            )
            text = linecache.getline(file, line).strip()
            lines.append(f"{line:6}{''.join(f'{cell:>10}' for cell in cells)}  {text}")
        return "\n".join([*lines, "", *(map(str, self.advice) if self.advice else ["No advice."])])


class Reports(list[Report]):
    """Those of a function's launches, in order."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self))


def inspect(launch: Launch) -> Report:
    (family, grid, stream, arguments, *_), target = launch, modes.current.get().target
    if target is None and not driver.has_device():
        raise ArgumentError(
            "`inspect` needs to know which GPU to compile for, and there is none here. Call it"
            ' under tilekit.backend("cuda", target="sm_90").'
        )
    backend = CudaBackend(arguments.device if arguments.device >= 0 else None, target)
    backend.check_grid(grid)
    is_here = (arguments.device >= 0 or target is None) and backend.multiprocessors()
    gpu = gpus.at_hand(backend.device) if is_here else gpus.typical(backend.architecture)
    cubin = compile_aside(family, arguments.key, backend.architecture)
    report = examine(cubin, backend.architecture, grid, arguments, gpu)
    if all(view.device != NOWHERE for view in arguments.views):
        from .counting import count

        report.cost = count(report.bytecode, grid, arguments, stream, gpu)
    return report


def compile_aside(
    family: Family, key: CacheKey, architecture: str, bytecode: bytes | None = None
) -> Cubin:
    """Code that does not count as warm, so that no manifest names it."""
    compile = partial(
        cubins.compile, architecture=architecture, with_remarks=True, bytecode=bytecode
    )
    return Specialization(family, key).compiled(compile)


def examine(
    cubin: Cubin, architecture: str, grid: Grid, arguments: Arguments, gpu: gpus.Gpu | None
) -> Report:
    assert cubin.bytecode and cubin.remarks is not None
    bytecode, used = cubin.bytecode(), resources.read(cubin.image)
    remarks = [Remark(*fields) for fields in cubin.remarks]
    advice = advise(
        Compiled(Flow(decode(bytecode)), used, remarks, architecture, arguments, grid, gpu)
    )
    blocks = gpus.MULTIPROCESSORS[architecture].blocks_that_fit(used)
    return Report(cubin.key, architecture, *used, blocks, advice, bytecode, cubin.image)
