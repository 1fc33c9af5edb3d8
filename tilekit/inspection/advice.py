"""Finds what makes compiled code slow, and says so by source line, in cuTile's terms."""

import linecache
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilekit_reference.ir import Frame, Function, Op, Tile
from tilekit_reference.ir.effects import parameters_behind
from tilekit_reference.ir.flow import Flow
from tilekit_reference.ir.kinds import ACCESSES, LOADS, accessed_tile

from ..arrays import View
from ..compiler.remarks import Remark
from ..compiler.resources import Resources
from ..core import convention
from ..core.arguments import ALIGNMENT, Arguments
from ..core.keys import ArrayKey, CacheKey, leaves_of
from .gpus import MULTIPROCESSORS, Gpu

SPILL_BYTES = 256
"""Smaller stack frames occur in the fastest kernels too."""
_SMALLEST_FOR_TMA, _SMALLEST_WORK = 256, 1 << 18
_FEWEST_BYTES_IN_FLIGHT = 8 << 10
_THREADS_WITH_EIGHT_WORKERS = 384
_REGISTER_BYTES = 256 << 10
_SMALLEST_STREAM = 8 << 20
_FEWEST_USES, _MOST_REREADS = 32, 8
_PRODUCTS = ("mmaf", "mmai", "mmaf_scaled")


class Advice(NamedTuple):
    kind: str
    file: str
    line: int
    message: str
    """The cause, and then the cure."""

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.kind}: {self.message}\n  {self.file}:{self.line}: {text}"


class Compiled(NamedTuple):
    flow: Flow
    resources: Resources
    remarks: list[Remark]
    architecture: str
    arguments: Arguments
    grid: tuple[int, int, int]
    gpu: Gpu | None

    @property
    def ops(self) -> list[Op]:
        return [op for op in self.flow.function.body.walk() if op.location]

    @property
    def is_large(self) -> bool:
        """A launch on little data takes a few microseconds, however it is written."""
        return sum(view.span for view in self.arguments.views) >= _SMALLEST_WORK

    def at(self, remark: Remark, names: tuple[str, ...]) -> list[Op]:
        place = remark.file, remark.line
        return [op for op in self.ops if op.name in names and op.location[0][:2] == place]


def advise(compiled: Compiled) -> list[Advice]:
    rules = _spill, _no_tma, _no_tensor_core, _little_reuse, _little_in_flight, _idle_grid
    return sorted({advice for rule in rules for advice in rule(compiled)}, key=lambda a: a[1:])


def overflows_registers(function: Function, key: CacheKey, architecture: str) -> bool:
    """Whether one tile alone fills a multiprocessor's registers, which needs no compile to see."""
    tiles = (_bytes(value.type) for op in function.body.walk() for value in op.results)
    room = _REGISTER_BYTES * (2 if MULTIPROCESSORS[architecture].has_tensor_memory else 1)
    return max(tiles, default=0) >= room * _cluster(key, architecture)


def faults(resources: Resources, remarks: list[Remark]) -> frozenset[str]:
    """The kinds of advice that make code not worth timing beside code without them."""
    found = {
        "spill": resources.stack_bytes >= SPILL_BYTES,
        "no-tensor-core": any(remark.detail == "FMA" for remark in remarks),
    }
    return frozenset(kind for kind, holds in found.items() if holds)


def _cluster(key: CacheKey, architecture: str) -> int:
    blocks = key.options.get("num_ctas")
    return (
        blocks.get(architecture, blocks.get("default")) if isinstance(blocks, dict) else blocks
    ) or 1


def _about(frame: Frame | Remark, kind: str, message: str) -> Advice:
    return Advice(kind, frame.file, frame.line, message)


def _bytes(type: Any) -> int:
    return type.nbytes if isinstance(type, Tile) else 0


def _spill(compiled: Compiled) -> Iterator[Advice]:
    stack, key = compiled.resources.stack_bytes, compiled.arguments.key
    is_oversized = overflows_registers(compiled.flow.function, key, compiled.architecture)
    if stack < (1 if is_oversized else SPILL_BYTES):
        return
    made = [op for op in compiled.ops if op.results]
    # The compiler does not say what spilled. The largest tile is the first to shrink.
    op = max(made, key=lambda op: (op.name in _PRODUCTS, _bytes(op.type), op.name in LOADS))
    options, cures = key.options, ["use smaller tiles"]
    if options.get("occupancy", 1) != 1:
        cures.insert(0, "lower `occupancy`")
    if compiled.resources.threads < _THREADS_WITH_EIGHT_WORKERS and options.get(
        "num_worker_warps"
    ) in (None, 1, 2, 4):
        cures.insert(0, "pass num_worker_warps=8")
    yield _about(
        op.location[0],
        "spill",
        f"The tiles do not fit in registers, so each thread keeps {stack} bytes in local memory,"
        f" which can cost a tenfold slowdown. This line makes a {op.type}. To cure it,"
        f" {', or '.join(cures)}.",
    )


def _misalignment(view: View, key: ArrayKey) -> str | None:
    name, elements = view.name, ALIGNMENT // view.itemsize
    if 1 not in key.strides:
        return (
            f"`{name}` has strides {view.strides}, and TMA needs one of 1. Pass a contiguous copy"
        )
    if view.address % ALIGNMENT:
        return f"`{name}` does not start at a multiple of 16 bytes. Pass an aligned copy"
    for axis, stride in enumerate(view.strides):
        if stride != 1 and stride % elements:
            return (
                f"the stride of axis {axis} of `{name}` is {stride * view.itemsize} bytes, which is"
                f" no multiple of 16. Pad that stride to a multiple of {elements} elements"
            )
    if key.address_divisor < ALIGNMENT and not key.is_list:
        return (
            f"the compiler is not told that `{name}` is aligned. Take it out of do_not_specialize"
        )
    return None


def _no_tma(compiled: Compiled) -> Iterator[Advice]:
    leaves = dict(leaves_of(compiled.arguments.key, ArrayKey))
    for remark in compiled.remarks:
        if remark.is_mma:
            continue
        for op in compiled.at(remark, ACCESSES):
            if "view" not in op.roles or _bytes(accessed_tile(op)) < _SMALLEST_FOR_TMA:
                continue
            views = convention.arrays_at(compiled.arguments, parameters_behind(compiled.flow, [op]))
            keys = [leaves.get(view.name) or leaves[view.name.rpartition("[")[0]] for view in views]
            cause = next(filter(None, map(_misalignment, views, keys)), None)
            if cause is None and "not 16-byte aligned" in remark.detail:
                cause = (
                    f"the compiler cannot tell that this part of `{views[0].name}` is aligned to 16"
                    " bytes. Give the slice's start to ct.assume_divisible_by"
                )
            if cause:
                verb = "load" if op.name in LOADS else "store"
                yield _about(remark, "no-tma", f"This {verb} cannot use TMA, because {cause}.")


def _no_tensor_core(compiled: Compiled) -> Iterator[Advice]:
    for remark in compiled.remarks:
        for op in compiled.at(remark, _PRODUCTS) if remark.detail == "FMA" else ():
            left, right = (value.type for value in op.operands[:2])
            if left.element.name == "f32":
                why = "its inputs are float32. Convert them with astype(ct.tfloat32), or to 16 bits"
            else:
                why = (
                    f"{left} times {right} is too small. Use tiles of 64 x 64, or at least 32 x 32"
                )
            yield _about(remark, "no-tensor-core", f"This mma is off the tensor cores: {why}.")


def _traffic(compiled: Compiled, loop: Op, load: Op) -> tuple[int, int]:
    """The bytes that a load in a loop asks for if the loop walks its array, and the array's own."""
    views = convention.arrays_at(compiled.arguments, parameters_behind(compiled.flow, [load]))
    (view,), flow = load.named("view"), compiled.flow
    if len(views) != 1 or len(views[0].shape) != len(view.type.tile):
        return 0, 0
    counter, elements, sharing = loop.regions[0].arguments[0], 1, list(compiled.grid)
    for index, axis, side in zip(load.named("index"), view.type.axes, view.type.tile, strict=False):
        walks = counter in flow.influences([index])
        elements *= views[0].shape[axis] if walks else side
        # Where the block's id decides where its walk begins, the blocks divide the axis.
        for value in flow.influences([index], lambda op: op.name == "next_index") if walks else ():
            if value.op and value.op.name == "get_tile_block_id":
                sharing[value.op.results.index(value)] = 1
    return elements * views[0].itemsize * math.prod(sharing), views[0].span


def _little_reuse(compiled: Compiled) -> Iterator[Advice]:
    for loop in (op for op in compiled.ops if op.name == "for"):
        body = loop.regions[0].ops
        products, loads = (
            [op for op in body if op.name in _PRODUCTS],
            [op for op in body if op.name == "load_view_tko"],
        )
        if not products or not loads:
            continue
        multiplies = sum(op.type.size * op.operands[0].type.shape[-1] for op in products)
        uses = multiplies / sum(op.type.size for op in loads)
        asked, held = map(sum, zip(*(_traffic(compiled, loop, op) for op in loads), strict=True))
        if uses < _FEWEST_USES and asked > _MOST_REREADS * held:
            yield _about(
                products[0].location[0],
                "small-tile",
                f"Each loaded element serves only {uses:.0f} multiplications, so the inputs are"
                f" read about {asked // held} times and the tensor cores wait. Make the tile that a"
                " block accumulates larger, such as 128 x 128.",
            )


def _little_in_flight(compiled: Compiled) -> Iterator[Advice]:
    loads = [op for op in compiled.ops if op.name in LOADS]
    held = sum(view.span for view in compiled.arguments.views)
    if not loads or held < _SMALLEST_STREAM or any(op.name in _PRODUCTS for op in compiled.ops):
        return
    largest = max(loads, key=lambda op: _bytes(op.type))
    blocks = MULTIPROCESSORS[compiled.architecture].blocks_that_fit(compiled.resources)
    if _bytes(largest.type) * blocks < _FEWEST_BYTES_IN_FLIGHT:
        yield _about(
            largest.location[0],
            "small-tile",
            f"The largest load is {_bytes(largest.type)} bytes, and {blocks} block(s) fit a"
            " multiprocessor, which is too little to keep memory busy. Use larger tiles, or a"
            " higher `occupancy`.",
        )


def _idle_grid(compiled: Compiled) -> Iterator[Advice]:
    clusters = _cluster(compiled.arguments.key, compiled.architecture)
    gpu, blocks = compiled.gpu, math.prod(compiled.grid)
    if gpu and compiled.is_large and 0 < blocks * clusters < gpu.multiprocessors / 2:
        ids = [op for op in compiled.ops if op.name == "get_tile_block_id"]
        yield _about(
            (ids or compiled.ops)[0].location[0],
            "idle-grid",
            f"The grid has {blocks} block(s), which leaves most of the {gpu.multiprocessors}"
            f" multiprocessors of the {gpu.name} idle. Use smaller tiles, or split a long loop over"
            " more blocks.",
        )
