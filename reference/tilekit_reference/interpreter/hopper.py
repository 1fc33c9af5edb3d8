"""Which instruction tileiras 13.5 gives an `mma` on sm_90, and how that instruction adds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import Function, Op
from ..ir.elements import E4M3, E5M2, F16, F32, F64, Element

ARCHITECTURE = "sm_90"
_DEFAULT_WARPS = 4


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


Instruction = TensorCore | FmaChain


def assign_instructions(function: Function) -> Iterator[tuple[Op, str]]:
    """Sets each product's "instruction", and yields those that cannot be modelled, with why."""
    hints: dict[str, Any] = function.hints.get("default", {}) | function.hints.get(ARCHITECTURE, {})
    warps = hints.get("num_worker_warps_per_cta", _DEFAULT_WARPS)
    for op in function.body.walk():
        if op.name == "mmaf_scaled":
            yield op, f"{ARCHITECTURE} has no scaled mma"
        elif op.name in ("mmaf", "mmai"):
            shares = _shares(op.type.shape, hints.get("num_cta_in_cga", 1))
            first, *others = (_choose(op, shape, warps) for shape in shares)
            op.attributes["instruction"] = first
            if any(other != first for other in others):
                yield op, "its instruction depends on how the compiler divides it among `num_ctas`"
            elif isinstance(first, FmaChain) and _may_round_products(op, shares[0], warps):
                yield op, "in a tile this small the compiler may or may not round each product"


def _shares(shape: tuple[int, ...], ctas: int) -> list[tuple[int, ...]]:
    """The shapes that one CTA's part of a result may have."""
    return [(*shape[:i], max(1, n // ctas), *shape[i + 1 :]) for i, n in enumerate(shape)]


def _outputs(shape: tuple[int, ...]) -> int:
    return shape[-1] * shape[-2] * (shape[0] if len(shape) == 3 else 1)


def _choose(op: Op, shape: tuple[int, ...], warps: int) -> Instruction:
    """Tensor cores are used if every warp gets a whole instruction's worth of the result."""
    element, depth = op.operands[0].type.element, op.operands[0].type.shape[-1]
    (rows, columns), for_each_warp = shape[-2:], _outputs(shape) // warps
    if element is F64:
        return FmaChain(min(rows, columns) >= 8 and depth >= 4 and for_each_warp >= 64)
    if element is F32 or rows < 16 or columns < 8 or for_each_warp < 128:
        return FmaChain()
    if element in (E4M3, E5M2):
        if len(shape) == 2 and rows >= 64 and depth >= 32:  # only wgmma takes FP8 as it is
            is_promoted = op.type.element is F32 and not op.attributes["fast"]
            return TensorCore(32, element, kept=13, promotes=128 if is_promoted else None)
        element = F16
    run = 256 // element.bits
    return TensorCore(min(run, depth), element) if 2 * depth >= run else FmaChain()


def _may_round_products(op: Op, shape: tuple[int, ...], warps: int) -> bool:
    """With fewer results than threads, tileiras may not fuse. Narrower products are exact."""
    element = op.operands[0].type.element
    return element in (F32, F64) and _outputs(shape) < 32 * warps
