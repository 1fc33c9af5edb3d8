"""How `strategies.operands` draws its extents, layouts and values."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from ..arrays import dtypes
from ..errors import ArgumentError
from .values import finfo, is_float, laid_out

VALUES = ("normal", "tiny", "large", "shifted")
_EXTENTS = (
    1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 192, 255, 256, 257,
    300, 513, 1000, 1024, 1025, 2049, 4100,
)  # fmt: skip
_MOST_ELEMENTS, _MOST_WORK = 1 << 16, 1 << 22
"""For one operand, and for the product of all the axes, which bounds a matmul's."""
_TINY, _LARGE, _SHIFT = 1e-4, 120, 200
"""Under any epsilon; past the overflow of exp; and past its underflow."""
_PRODUCT = r"\w+(?:\*\w+)*"


class Shape(NamedTuple):
    axes: list[str]
    bounds: list[str]
    """The least value of an integer operand and one more than the greatest, if they are given."""

    @classmethod
    def parsed(cls, text: Any) -> "Shape":
        tidy = re.sub(r"\s*(\*|\.\.)\s*", r"\1", text.strip()) if isinstance(text, str) else "?"
        axes, _, bounds = f" {tidy}".partition(" in ")
        shape = cls(axes.split(), bounds.split("..") if bounds else [])
        terms = [*shape.axes, *(bound.removeprefix("-") for bound in shape.bounds)]
        if len(shape.bounds) not in (0, 2) or not all(re.fullmatch(_PRODUCT, t) for t in terms):
            raise ArgumentError(
                f'The shape {text!r} is not understood. Write it as "m k", "2*n 64" or "m in 0..n".'
            )
        return shape

    def names(self) -> list[str]:
        return re.findall(r"\b[^\W\d]\w*", " ".join([*self.axes, *self.bounds]))

    def extents(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(_evaluated(axis, sizes) for axis in self.axes)


def _evaluated(product: str, sizes: dict[str, int]) -> int:
    factors = product.removeprefix("-").split("*")
    value = math.prod(int(factor) if factor.isdecimal() else sizes[factor] for factor in factors)
    return -value if product.startswith("-") else value


def drawn_operands(
    shapes: list[Shape],
    kinds: list[Any],
    layouts: Sequence[str],
    values: Sequence[str],
    given: dict[str, Any],
) -> st.SearchStrategy[tuple[Any, ...]]:
    names = list(dict.fromkeys(name for shape in shapes for name in shape.names()))
    if unknown := sorted(given.keys() - {*names}):
        raise ArgumentError(f"No shape has the axes {unknown}. Choose from {names}.")
    extents = {name: _extents_for(name, given.get(name, _EXTENTS)) for name in names}
    free = [name for name in names if name not in given]
    plainest = st.just(layouts[0])

    @st.composite
    def operands(draw: st.DrawFn) -> tuple[Any, ...]:
        sizes = {name: draw(own) for name, own in extents.items()}
        _fit(sizes, draw(st.permutations(free)), shapes)
        # One strategy for several operands gives them one dtype.
        chosen = {id(k): draw(k) for k in dict.fromkeys(kinds) if isinstance(k, st.SearchStrategy)}
        own_dtypes = [chosen.get(id(kind), kind) for kind in kinds]
        filling = draw(st.sampled_from(values))
        floats = [i for i, own in enumerate(own_dtypes) if "float" in dtypes.require("dtype", own)]
        # Two large operands would overflow their product.
        odd_one = draw(st.sampled_from([*floats[:1], *floats] or [0]))
        rng, arrays = np.random.default_rng(draw(st.integers(0, 2**16))), []
        for position, (shape, kind) in enumerate(zip(shapes, own_dtypes, strict=True)):
            dtype = dtypes.numpy_dtype(dtypes.require("dtype", kind))
            layout = draw(plainest | st.sampled_from(layouts))
            array = laid_out(layout, shape.extents(sizes), dtype, np.nan if is_float(dtype) else 0)
            if shape.bounds or not is_float(dtype):
                array[...] = _integers(rng, array, [_evaluated(b, sizes) for b in shape.bounds])
            else:
                array[...] = _floats(rng, array, filling if position == odd_one else "normal")
            arrays.append(_as_tensor(array, kind) if str(kind).startswith("torch.") else array)
        return tuple(arrays)

    return operands()


def _extents_for(name: str, given: Any) -> st.SearchStrategy[int]:
    if isinstance(given, st.SearchStrategy):
        return given
    choices = given if isinstance(given, range | list | tuple) else [given]
    if not choices or not all(isinstance(n, int) and n >= 0 for n in (choices[0], choices[-1])):
        raise ArgumentError(f"`{name}` is {given!r}. Pass an int, a range, a list or a strategy.")
    return st.sampled_from(choices)


def _fit(sizes: dict[str, int], free: Sequence[str], shapes: list[Shape]) -> None:
    """Halves axes until a test is quick. They stay beside powers of two. The first goes last."""

    def excess() -> list[str]:
        large = [s for s in shapes if math.prod(s.extents(sizes)) > _MOST_ELEMENTS]
        large = shapes if math.prod(sizes.values()) > _MOST_WORK else large
        return [n for n in free if sizes[n] > 3 and any(n in shape.names() for shape in large)]

    while names := excess():
        name = max([name for name in names if name != free[0]] or names, key=sizes.__getitem__)
        power = 1 << round(math.log2(sizes[name]))
        offset = sizes[name] - power
        sizes[name] = power // 2 + offset if abs(offset) <= 1 else sizes[name] // 2


def _integers(rng: np.random.Generator, array: np.ndarray, bounds: list[int]) -> np.ndarray:
    usual = {"b": (0, 2), "u": (0, 20)}.get(array.dtype.kind, (-10, 10))
    low, high = bounds or usual
    if low >= high and array.size:
        raise ArgumentError(f"An operand's range is {low}..{high}, which is empty. Widen it.")
    values = rng.integers(low, max(high, low + 1), array.shape)
    return np.where(rng.random(array.shape) < 0.2, rng.choice([low, high - 1], array.shape), values)


def _floats(rng: np.random.Generator, array: np.ndarray, filling: str) -> np.ndarray:
    """A sum along any axis stays finite, as does a square."""
    values, largest = rng.standard_normal(array.shape), float(finfo(array.dtype).max)
    longest = max((1, *array.shape))
    if filling == "tiny":
        return values * max(_TINY, float(finfo(array.dtype).tiny))
    if filling == "large":
        return rng.uniform(-1, 1, array.shape) * min(_LARGE, largest / 4 / math.sqrt(longest))
    if filling == "shifted":
        return values + rng.choice([-1, 1]) * rng.choice([5, _SHIFT, _SHIFT]).clip(
            0, largest / 2 / longest
        )
    return values


def _as_tensor(array: np.ndarray, dtype: Any) -> Any:
    """With the same strides and alignment, in memory of torch's own."""
    torch, size = sys.modules["torch"], array.itemsize
    memory: Any = array
    while memory.base is not None:
        memory = memory.base
    offset = (array.ctypes.data - memory.ctypes.data) // size
    start = offset - array.ctypes.data % 64 // size
    flat = torch.from_numpy(memory[start:].view(np.uint8)).clone().view(dtype)
    strides = [stride // size for stride in array.strides]
    return flat.as_strided(array.shape, strides, offset - start).detach()
