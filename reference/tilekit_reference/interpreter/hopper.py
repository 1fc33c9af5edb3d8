"""Which instruction tileiras 13.5 gives an `mma` on sm_90, and how that instruction adds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Function, Op
from ..ir.elements import E4M3, E5M2, F16, F32, F64, TF32, Element
from ..ir.kinds import ACCESSES, accessed_tile

ARCHITECTURE = "sm_90"
_DEFAULT_WARPS = 4
_SHARED_BYTES = 227 << 10
_FP8_BITS = 13


@dataclass(frozen=True)
class TensorCore:
    """Adds `run` products at a time to the accumulator, each cut `kept` bits below the largest."""

    run: int
    factors: Element
    """The type in which the factors arrive."""
    kept: int = 25
    promotes: int | None = None
    """If set, each span of so many products starts from zero, and is then added in float32."""


@dataclass(frozen=True)
class FmaChain:
    """One product at a time. Without tensor cores the accumulator is added last."""

    accumulator_first: bool = False
    surely_fused: bool = True
    """Where a thread has one result at most, the compiler may round each product first."""


Instruction = TensorCore | FmaChain


class Choice(NamedTuple):
    instruction: Instruction | None
    doubt: str | None
    """Why the GPU may give other bits, whatever the values are."""


def choices(function: Function) -> dict[Op, Choice]:
    hints = function.hints.get("default", {}) | function.hints.get(ARCHITECTURE, {})
    warps = hints.get("num_worker_warps_per_cta", _DEFAULT_WARPS)
    tiled = (op for op in function.body.walk() if op.name in ACCESSES and "view" in op.attributes)
    may_not_fit = sum(accessed_tile(op).nbytes for op in tiled) > _SHARED_BYTES

    def choice(op: Op) -> Choice:
        if op.name == "mmaf_scaled":
            return Choice(None, f"{ARCHITECTURE} has no scaled mma")
        shares = _shares(op.type.shape, hints.get("num_cta_in_cga", 1))
        instruction, *others = (_instruction(op, shape, warps) for shape in shares)
        doubt = None
        if any(other != instruction for other in others):
            doubt = "its instruction depends on how the compiler divides it among `num_ctas`"
        elif instruction == TensorCore(4, TF32):
            doubt = "tileiras 13.5 gets half of the rows wrong for tfloat32 with K = 4. Use K = 8"
        elif may_not_fit and isinstance(instruction, TensorCore) and instruction.kept == _FP8_BITS:
            doubt = "its tiles may not fit shared memory, and tileiras then widens FP8 to float16"
        return Choice(instruction, doubt)

    return {op: choice(op) for op in function.body.walk() if op.name.startswith("mma")}


def _shares(shape: tuple[int, ...], ctas: int) -> list[tuple[int, ...]]:
    """The shapes that one CTA's part of a result may have."""
    return [(*shape[:i], max(1, n // ctas), *shape[i + 1 :]) for i, n in enumerate(shape)]


def _instruction(op: Op, shape: tuple[int, ...], warps: int) -> Instruction:
    """Tensor cores are used if every warp gets a whole instruction's worth of the result."""
    element, depth = op.operands[0].type.element, op.operands[0].type.shape[-1]
    (rows, columns), for_each_warp = shape[-2:], math.prod(shape) // warps
    plain = FmaChain(surely_fused=for_each_warp > 32)
    if element is F64:
        fits = min(rows, columns) >= 8 and depth >= 4 and for_each_warp >= 64
        return FmaChain(accumulator_first=True) if fits else plain
    if element is F32 or rows < 16 or columns < 8 or for_each_warp < 128:
        return plain
    if element in (E4M3, E5M2):
        # Only wgmma takes FP8 as it is.
        if len(shape) == 2 and rows >= 64 and depth >= 32 and warps >= 4:
            is_promoted = op.type.element is F32 and not op.attributes["fast"]
            return TensorCore(32, element, kept=_FP8_BITS, promotes=128 if is_promoted else None)
        element = F16
    run = 256 // element.bits
    return TensorCore(min(run, depth), element) if 2 * depth >= run else plain
