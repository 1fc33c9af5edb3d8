"""Refuses what tileiras's verifier refuses and cuTile's front end lets through."""

from collections.abc import Iterator

from . import elements as e
from .errors import InvalidKernelError
from .ir import Function, Op, Tile, TileView

_MOST_ELEMENTS = 1 << 24
_IEEE = ("even", "zero", "down", "up")
_ARITHMETIC = (e.F16, e.BF16, e.F32, e.F64)


def verify(function: Function, target: str | None) -> None:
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
            if type.padding not in (None, "zero") and not type.tensor.element.format:
                yield (
                    f"Padding with {type.padding} needs a floating-point array, not"
                    f" {type.tensor.element}. Use PaddingMode.ZERO"
                )


def _op_problems(op: Op) -> Iterator[str]:
    if op.name in ("absf", "negf", "maxf", "minf") and op.type.element not in _ARITHMETIC:
        yield f"{op.type.element} has no arithmetic. Convert it with astype first"
    if op.name.startswith("multimem"):
        yield "Multicast (ct.multicast_*) needs several GPUs; the reference backend cannot run it"
