"""Hypothesis strategies for kernel arguments. Each shrinks towards small, plain and contiguous."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from ..arrays import dtypes as _dtypes
from ..errors import ArgumentError
from .operands import VALUES, Shape, drawn_operands
from .values import is_float, laid_out, random_values

__all__ = ["arrays", "dtypes", "moe_routings", "operands", "ragged_extents"]

_LAYOUTS = ("contiguous", "misaligned", "padded", "strided", "transposed")
_OPERAND_LAYOUTS = (*_LAYOUTS, "pitched", "permuted")
_KINDS = {
    "bool": ["bool_"],
    "int": ["int32", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64"],
    "float": ["float32", "float16", "bfloat16", "float64"],
    "fp8": ["float8_e4m3fn", "float8_e5m2"],
}


def _choose(name: str, chosen: Sequence[str], known: Any) -> None:
    if not chosen or not set(chosen) <= set(known):
        raise ArgumentError(f"`{name}` is {chosen!r}. Choose some of {', '.join(known)}.")


def dtypes(*kinds: str) -> st.SearchStrategy[np.dtype[Any]]:
    """NumPy dtypes of the kinds "float", "int", "bool" and "fp8". By default, the first two."""
    _choose("kinds", kinds := kinds or ("float", "int"), _KINDS)
    return st.sampled_from([_dtypes.numpy_dtype(name) for kind in kinds for name in _KINDS[kind]])


def ragged_extents(tile: int, max_tiles: int = 3, min_size: int = 1) -> st.SearchStrategy[int]:
    """Lengths up to `max_tiles` tiles, half of them at or beside a multiple of `tile`."""
    largest = tile * max_tiles
    near = {n * tile + offset for n in range(max_tiles + 1) for offset in (-1, 0, 1)}
    edges = sorted({min_size, *(size for size in near if min_size <= size <= largest)})
    return st.integers(min_size, largest) | st.sampled_from(edges)


def _value(draw: st.DrawFn, value: Any) -> Any:
    return draw(value) if isinstance(value, st.SearchStrategy) else value


@st.composite
def arrays(
    draw: st.DrawFn,
    dtype: Any,
    shape: Any,
    *,
    layouts: Sequence[str] = _LAYOUTS,
    edge_values: bool = True,
    finite: bool = False,
) -> np.ndarray:
    """NumPy arrays and views. `dtype`, `shape` and each extent may be strategies.

    With `edge_values`, arrays may hold extremes, subnormals and, unless `finite`, NaN and infinity.
    """
    _choose("layouts", layouts, _LAYOUTS)
    if (name := _dtypes.name_of(dtype := _value(draw, dtype))) is None:
        raise ArgumentError(f"`dtype` is {dtype}. Choose one of {', '.join(_dtypes.ITEMSIZES)}.")
    dtype, shape = _dtypes.numpy_dtype(name), _value(draw, shape)
    shape = tuple(_value(draw, extent) for extent in (shape if np.iterable(shape) else (shape,)))
    array = laid_out(draw(st.sampled_from(layouts)) if shape else "contiguous", shape, dtype)
    filling = draw(st.sampled_from(["ones", "counting", "random", "edges"][: 3 + edge_values]))
    if filling == "ones":
        array[...] = 1
    elif filling == "counting":
        array[...] = (np.arange(array.size) % 100).reshape(shape)
    else:
        rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
        plain = rng.standard_normal(shape) if is_float(dtype) else rng.integers(0, 100, shape)
        array[...] = random_values(rng, shape, dtype, finite) if filling == "edges" else plain
    return array


def operands(
    *shapes: str,
    dtype: Any,
    layouts: Sequence[str] = _OPERAND_LAYOUTS,
    values: Sequence[str] = VALUES,
    **sizes: Any,
) -> st.SearchStrategy[tuple[Any, ...]]:
    """A tuple with an array for each shape, such as "m k". Axes of one name have one extent.

    An axis may also be a number or a product, as in "2*n". "t k in 0..e" holds integers from 0 up
    to `e`. `dtype` is one for all operands, or a list with one for each. A torch dtype gives
    tensors. `sizes` fixes axes by name, each to an int, a range, a list or a strategy.
    """
    _choose("layouts", layouts, (*_OPERAND_LAYOUTS, "broadcast"))
    _choose("values", values, VALUES)
    dtypes = list(dtype) if isinstance(dtype, list | tuple) else [dtype] * len(shapes)
    if not shapes or len(dtypes) != len(shapes):
        raise ArgumentError(
            f"There are {len(shapes)} shape(s), and `dtype` is {dtype}. Pass one or more shapes,"
            " and one dtype or one for each."
        )
    for own in dtypes:
        if not (isinstance(own, st.SearchStrategy) or _dtypes.name_of(own)):
            raise ArgumentError(f"`dtype` is {own}. Choose one of {', '.join(_dtypes.ITEMSIZES)}.")
    return drawn_operands(list(map(Shape.parsed, shapes)), dtypes, layouts, values, sizes)


@st.composite
def moe_routings(
    draw: st.DrawFn, *, max_tokens: int = 64, max_top_k: int = 10, max_experts: int = 1023
) -> tuple[np.ndarray, int]:
    """`(topk_ids, num_experts)`: uniform, skewed, empty, duplicate and invalid routings."""
    experts = draw(st.integers(1, min(8, max_experts)) | st.integers(1, max_experts))
    shape = draw(st.integers(0, max_tokens)), draw(st.integers(1, max_top_k))
    dtype = draw(st.sampled_from([np.int32, np.uint32, np.int64]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    ids = rng.integers(0, experts, shape)
    match draw(st.sampled_from(["uniform", "skewed", "last", "duplicate"])):
        case "skewed":
            ids = np.minimum(rng.geometric(0.5, shape) - 1, experts - 1)
        case "last":
            ids[:] = experts - 1
        case "duplicate":
            ids[:] = ids[:, :1]
    if share := draw(st.sampled_from([0, 0.2, 1])):
        # 2^32 is expert 0 to code that narrows int64 ids.
        invalid = [-1, experts, experts + 1, 2**31 - 1, *[2**32] * (dtype is np.int64)]
        ids = np.where(rng.random(shape) < share, rng.choice(invalid, shape), ids)
    return ids.astype(dtype), experts
