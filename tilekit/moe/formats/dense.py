"""Weights as a plain bf16 or fp16 array, which is whatever no other format claims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import arrays
from ...arrays import View
from ...errors import ArgumentError
from ...ops.plan import Spec
from ..common import checks
from .base import FORMATS, Format, Stack


@dataclass(frozen=True)
class Dense(Format):
    name = "dense"
    is_trainable = True

    @classmethod
    def arrays_of(cls, weights: Any) -> tuple[Any, ...]:
        return (weights,)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Any]) -> Any:
        return arrays[0]

    @classmethod
    def check(cls, name: str, weights: Any, dtypes: tuple[str, ...]) -> tuple[Stack, list[View]]:
        view = arrays.require(name, weights)
        for other in FORMATS.values():
            if view.dtype in other.own_dtypes:
                raise ArgumentError(
                    f"Argument `{name}` has dtype {view.dtype}. Pass it with its scales, as"
                    f" tilekit.moe.{other.public_class.__name__}({', '.join(other.parts)})."
                )
        view = checks.stack(name, view, dtypes)
        return Stack(name, cls.name, Spec.of(view), checks.is_transposed(view)), [view]


def format_of(weights: Any) -> type[Format]:
    for format in FORMATS.values():
        if format.public_class and isinstance(weights, format.public_class):
            return format
    return Dense


def checked(
    name: str,
    weights: Any,
    experts: int | None = None,
    allow_large: bool = True,
    dtypes: tuple[str, ...] = checks.HALF_FLOATS,
) -> tuple[Stack, list[View]]:
    """Checks weights of any format. `experts` is the number that they must have, if it is known."""
    stack, views = format_of(weights).check(name, weights, dtypes)
    if experts is not None:
        checks.shape(views[0], (experts, *views[0].shape[1:]), f"the routing has {experts} experts")
    if 0 in stack.shape:
        raise ArgumentError(f"Argument `{name}` has shape {stack.shape}. No axis may be empty.")
    if allow_large:
        checks.fits_i32(f"The element count of one expert of `{name}`", math.prod(stack.shape[1:]))
    else:
        cure = "Pass allow_large_weights=True"
        checks.fits_i32(f"The element count of `{name}`", math.prod(stack.shape), cure)
    return stack, views
