"""The conditions on MoE arguments. Every check comes before any allocation."""

import math
from typing import Any

from .. import arrays
from ..arrays import View
from ..errors import ArgumentError

I32_MAX = 2**31 - 1


def array(name: str, value: Any, dtypes: tuple[str, ...], axes: tuple[str, ...]) -> View:
    view = arrays.require(name, value)
    if view.dtype not in dtypes:
        raise ArgumentError(
            f"Argument `{name}` has dtype {view.dtype}. Convert it to {' or '.join(dtypes)}."
        )
    if len(view.shape) != len(axes):
        raise ArgumentError(f"Argument `{name}` has shape {view.shape}. Pass [{', '.join(axes)}].")
    if not view.is_contiguous:
        raise ArgumentError(
            f"Argument `{name}` is not contiguous: shape {view.shape}, strides {view.strides}."
            " Pass a contiguous copy."
        )
    for axis, extent in zip(axes, view.shape, strict=True):
        fits_i32(f"The {axis} dimension of `{name}`", extent)
    return view


def shape(view: View, due: tuple[int, ...], reason: str) -> None:
    if view.shape != due:
        raise ArgumentError(f"Argument `{view.name}` has shape {view.shape}. Pass {due}: {reason}.")


def fits_i32(quantity: str, value: int, cure: str = "Split the work into smaller calls") -> None:
    if value > I32_MAX:
        raise ArgumentError(f"{quantity} is {value}, past the i32 limit of {I32_MAX}. {cure}.")


def weights(name: str, value: Any, experts: int, allow_large: bool) -> View:
    view = array(name, value, ("bfloat16",), ("experts", "out_features", "in_features"))
    shape(view, (experts, *view.shape[1:]), f"the routing has {experts} experts")
    if 0 in view.shape:
        raise ArgumentError(f"Argument `{name}` has shape {view.shape}. No axis may be empty.")
    if allow_large:
        fits_i32(f"The element count of one expert of `{name}`", math.prod(view.shape[1:]))
    else:
        cure = "Pass allow_large_weights=True"
        fits_i32(f"The element count of `{name}`", math.prod(view.shape), cure)
    return view


def rows(name: str, value: Any, due: tuple[int, int], reason: str) -> View:
    view = array(name, value, ("bfloat16",), ("rows", "features"))
    shape(view, due, reason)
    fits_i32(f"The element count of `{name}`", math.prod(due))
    return view


def route_weights(value: Any, tokens: int, top_k: int) -> View:
    view = array("route_weights", value, ("float32",), ("tokens", "top_k"))
    shape(view, (tokens, top_k), "one weight for each route")
    return view


def output(value: Any, due: tuple[int, int], inputs: list[View]) -> list[View]:
    """The view of `out`, if there is one."""
    fits_i32("The element count of the output", math.prod(due))
    if value is None:
        return []
    view = rows("out", value, due, "the shape of the result")
    if not view.writable:
        raise ArgumentError("Argument `out` is read-only. Pass a writable array.")
    for other in inputs:
        if other.device == view.device and any(
            len(g) > 1 for g in arrays.overlapping([view, other])
        ):
            raise ArgumentError(f"Argument `out` overlaps `{other.name}`. Pass a separate array.")
    return [view]
