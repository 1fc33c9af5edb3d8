"""The conditions on MoE arguments. Every check comes before any allocation."""

import math
import operator
from dataclasses import replace
from typing import Any

from ... import arrays
from ...arrays import View
from ...errors import ArgumentError

I32_MAX = 2**31 - 1
MOST_EXPERTS = 1023
"""Inactive routes take the last of 1024 buckets."""
HALF_FLOATS = ("bfloat16", "float16")


def count(name: str, value: Any, most: int, reason: str = "") -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not (is_integer and 1 <= value <= most):
        raise ArgumentError(
            f"Argument `{name}` is {value!r}. Pass an int from 1 to {most}{reason}."
        )
    return operator.index(value)


def array(
    name: str, value: Any, dtypes: tuple[str, ...], axes: tuple[str, ...], is_stack: bool = False
) -> View:
    view = arrays.require(name, value)
    if view.dtype not in dtypes:
        cure = f"Convert it to {' or '.join(dtypes)}"
        raise ArgumentError(f"Argument `{name}` has dtype {view.dtype}. {cure}.")
    if len(view.shape) != len(axes):
        raise ArgumentError(f"Argument `{name}` has shape {view.shape}. Pass [{', '.join(axes)}].")
    if not (view.is_contiguous or (is_stack and is_transposed(view))):
        raise ArgumentError(
            f"Argument `{name}` is not contiguous: shape {view.shape}, strides {view.strides}."
            f" Pass a contiguous copy{', or the .mT of one' if is_stack else ''}."
        )
    for axis, extent in zip(axes, view.shape, strict=True):
        fits_i32(f"The {axis} dimension of `{name}`", extent)
    return view


def is_transposed(stack: View) -> bool:
    """Whether the stack is contiguous only once its last two axes are swapped."""
    if stack.is_contiguous:
        return False
    shape, strides = ((sizes[0], sizes[2], sizes[1]) for sizes in (stack.shape, stack.strides))
    return replace(stack, shape=shape, strides=strides).is_contiguous


def shape(view: View, due: tuple[int, ...], reason: str) -> None:
    if view.shape != due:
        raise ArgumentError(f"Argument `{view.name}` has shape {view.shape}. Pass {due}: {reason}.")


def fits_i32(quantity: str, value: int, cure: str = "Split the work into smaller calls") -> None:
    if value > I32_MAX:
        raise ArgumentError(f"{quantity} is {value}, past the i32 limit of {I32_MAX}. {cure}.")


def stack(name: str, value: Any, dtypes: tuple[str, ...] = HALF_FLOATS) -> View:
    return array(name, value, dtypes, ("experts", "out_features", "in_features"), is_stack=True)


def bias(name: str, value: Any, weights: str, due: tuple[int, ...], dtype: str) -> View | None:
    if value is None:
        return None
    view = array(name, value, (dtype, "float32"), ("experts", "out_features"))
    shape(view, due[:2], f"one term for each row of `{weights}`")
    fits_i32(f"The element count of `{name}`", math.prod(view.shape))
    return view


def rows(name: str, value: Any, dtypes: tuple[str, ...], due: tuple[int, int], reason: str) -> View:
    view = array(name, value, dtypes, ("rows", "features"))
    shape(view, due, reason)
    fits_i32(f"The element count of `{name}`", math.prod(due))
    return view


def route_weights(value: Any, dtype: str, tokens: int, top_k: int) -> View:
    view = array("route_weights", value, ("float32", dtype), ("tokens", "top_k"))
    shape(view, (tokens, top_k), "one weight for each route")
    return view


def output(value: Any, due: tuple[int, int], inputs: list[View]) -> list[View]:
    """The view of `out`, if there is one. It has the dtype of the first input."""
    fits_i32("The element count of the output", math.prod(due))
    if value is None:
        return []
    view = rows("out", value, (inputs[0].dtype,), due, "the shape of the result")
    if not view.writable:
        raise ArgumentError("Argument `out` is read-only. Pass a writable array.")
    for other in inputs:
        if other.device == view.device and arrays.aliases([view, other]):
            raise ArgumentError(f"Argument `out` overlaps `{other.name}`. Pass a separate array.")
    return [view]
