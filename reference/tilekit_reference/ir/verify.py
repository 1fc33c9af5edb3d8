"""Refuses what tileiras's verifier refuses and cuTile's front end lets through."""

from collections.abc import Iterator

from ..errors import InvalidKernelError
from . import elements as e
from .kinds import ELEMENTWISE
from .nodes import Function, Op, Tile, TileView

_MOST_ELEMENTS = 1 << 24
_ANY_FLOAT = ("ftof", "ftoi", "bitcast")
_ARITHMETIC = (e.F16, e.BF16, e.F32, e.F64)


def verify(function: Function) -> None:
    for op in function.body.walk():
        for problem in (*_type_problems(op), *_op_problems(op)):
            raise InvalidKernelError(f"{problem}:\n{op.location}")


def _type_problems(op: Op) -> Iterator[str]:
    for type in (value.type for value in op.results):
        if isinstance(type, Tile):
            if type.size > _MOST_ELEMENTS:
                yield f"{type} has more than 2^24 elements. Use a smaller tile"
            if any(size < 1 or size & size - 1 for size in type.shape):
                yield f"Every side of {type} must be a power of two"
            if type.element is e.E2M1 and type.size % 2:
                yield f"{type} must have an even number of elements"
        elif isinstance(type, TileView):
            if not type.tile:
                yield "A 0-d array has no tile views. Use ct.gather, ct.scatter or ct.atomic_add"
            if not _can_pad(type.tensor.element, type.padding):
                element = type.tensor.element
                yield f"{element} has no {type.padding} to pad with. Use PaddingMode.ZERO"


def _can_pad(element: e.Element, padding: str | None) -> bool:
    if padding in (None, "zero") or (format := element.format) is None:
        return padding in (None, "zero")
    if padding == "neg_zero":
        return element is not e.E8M0
    return format.specials == "ieee" or format.specials == padding


def _op_problems(op: Op) -> Iterator[str]:
    source = op.operands[0].type.element if op.name in ELEMENTWISE else None
    if source and source.format and source not in _ARITHMETIC and op.name not in _ANY_FLOAT:
        yield f"{source} has no arithmetic or comparisons. Convert it with astype first"
    if op.name == "select" and op.type.element is e.E2M1:
        yield f"ct.where cannot choose between {e.E2M1} tiles. Convert them with astype first"
    if op.name == "itof" and op.type.element is e.E8M0:
        yield f"Integers do not convert to {e.E8M0}. Convert to float32 first"
    between_halves = op.name == "ftof" and source is e.BF16 and op.type.element is e.F16
    if between_halves and op.attributes["rounding"] not in ("even", "zero"):
        yield "bf16 converts to f16 only with RoundingMode.RN or RZ"
    if op.name == "iota" and op.type.size > 1 << op.type.element.bits:
        yield f"{op.type.element} cannot count to {op.type.size}. Give arange a wider dtype"
    if op.name.startswith("multimem"):
        yield "Multicast (ct.multicast_*) needs several GPUs; the reference backend cannot run it"
