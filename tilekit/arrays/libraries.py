"""Finds the adapter for an array, and makes the checks that hold for every library."""

from dataclasses import replace
from typing import Any

from .. import symbolic
from ..errors import ArgumentError
from .cuda_interface import CudaInterface
from .cupy_arrays import CuPy
from .dlpack import DLPack
from .jax_arrays import Jax
from .mapped_arrays import Mapped
from .numpy_arrays import NUMPY
from .spec import Specs
from .torch_tensors import Torch
from .view import ALIGNMENT, View, any_bits, contiguous, needs_copy

LIBRARIES = (Mapped(), NUMPY, Torch(), Specs(), CuPy(), Jax(), CudaInterface(), DLPack())
"""The first that owns an array describes it."""


def describe(name: str, array: Any, in_outline: bool = False) -> View | None:
    """None if the object is no array. No kernel may be launched on an outline."""
    if isinstance(array, View):
        return replace(array, name=name)
    for library in LIBRARIES:
        if library.owns(array):
            view = (library.outline if in_outline else library.describe)(name, array)
            if symbolic.is_recording():
                own = symbolic.concrete((view.library, view.device))
                view = replace(view, library=own[0], device=own[1])
            return view if in_outline else _normalized(view)
    return None


def require(name: str, array: Any) -> View:
    if (view := describe(name, array)) is None:
        raise ArgumentError(
            f"Argument `{name}` is a {type(array).__name__}, not an array. Pass a NumPy, torch,"
            " CuPy or Numba array, such as np.asarray(...)."
        )
    return view


def _normalized(view: View) -> View:
    if 0 in view.shape:  # libraries disagree about what an empty array's address and strides are
        return replace(view, address=0, strides=contiguous(view.shape))
    if any_bits(view.strides) < 0:
        pairs = list(zip(view.shape, view.strides, strict=True))
        if any(stride < 0 and extent > 1 for extent, stride in pairs):
            raise needs_copy(view.name, f"has negative strides {view.strides}")
        view = replace(view, strides=tuple(abs(stride) for _, stride in pairs))
    if view.address % ALIGNMENT and view.address % view.itemsize:
        raise needs_copy(view.name, f"is not aligned to its {view.itemsize}-byte elements")
    return view
