"""Values and layouts that find bugs, for every dtype."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def finfo(dtype: DTypeLike) -> Any:
    if np.issubdtype(dtype, np.floating):
        return np.finfo(np.dtype(dtype))
    import ml_dtypes  # version 0.7 takes a second to import

    return ml_dtypes.finfo(dtype)


def edge_values(dtype: np.dtype[Any], finite: bool = False) -> np.ndarray:
    if dtype == np.bool_:
        return np.array([False, True])
    if not is_float(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, -128, 255, 256, 257, 65520]
        near += [
            2**24 + 1,
            2**24 + 2**16 + 1,
            2**53 + 1,
            low,
            low + 1,
            high - 1,
            high,
            high // 2 + 1,
        ]
        return np.array(list(dict.fromkeys(n for n in near if low <= n <= high)), dtype)
    info = finfo(dtype)
    largest, tiny, eps = float(info.max), float(info.tiny), float(info.eps)
    signed = [0.0, 1.0, 2.5, float(info.smallest_subnormal), tiny, largest, np.inf]
    positive = [0.5, 1.5, 3.0, 1 + eps, 1 - eps / 2, eps / 2, tiny * (1 - eps), 1.00390625, 464.0]
    numbers = [*signed, *(-n for n in signed), *positive, 65520.0, 2.0**31, -129.0, 2.0**63, np.nan]
    with np.errstate(all="ignore"):
        values = np.array(numbers).astype(dtype)
        values = values[np.isfinite(values.astype(np.float64))] if finite else values
    _, first = np.unique(values.view(f"u{dtype.itemsize}"), return_index=True)
    return values[np.sort(first)]


def random_values(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], finite: bool = False
) -> np.ndarray:
    """Small numbers, with one in six an edge value."""
    if is_float(dtype):
        values = np.array(rng.standard_normal(shape) * 4).astype(dtype)
    else:
        values = np.array(rng.integers(0 if dtype.kind in "ub" else -20, 20, shape))
        values = np.array(values % 2 if dtype == np.bool_ else values).astype(dtype)
    chosen = rng.random(shape) < 1 / 6
    values[chosen] = rng.choice(edge_values(dtype, finite), np.count_nonzero(chosen))
    return values


def laid_out(
    layout: str, shape: tuple[int, ...], dtype: np.dtype[Any], gaps: Any = 0
) -> np.ndarray:
    """An array that is aligned to 64 bytes, unless it is "misaligned". `gaps` fills its memory."""

    def filled(*extents: int, skipped: int = 0) -> np.ndarray:
        memory = np.full(math.prod(extents) + 64 + skipped, gaps).astype(dtype)
        start = -memory.ctypes.data % 64 // dtype.itemsize + skipped
        return memory[start : start + math.prod(extents)].reshape(extents)

    match layout if shape else "contiguous":
        case "misaligned":
            return filled(*shape, skipped=1)
        case "padded":
            return filled(*shape[:-1], shape[-1] + 3)[..., : shape[-1]]
        case "pitched":  # each row begins at a multiple of 16 elements
            return filled(*shape[:-1], shape[-1] // 16 * 16 + 16)[..., : shape[-1]]
        case "strided":
            return filled(*(2 * extent for extent in shape))[(np.s_[::2],) * len(shape)]
        case "transposed":
            return filled(*shape[::-1]).T
        case "permuted" if len(shape) > 2:  # as heads are that were split off a row
            return filled(*shape[:-3], shape[-2], shape[-3], shape[-1]).swapaxes(-2, -3)
        case "permuted" if len(shape) == 2:
            return filled(*shape[::-1]).T
        case "broadcast":
            row = filled(1, *shape[1:])
            return np.lib.stride_tricks.as_strided(row, shape, (0, *row.strides[1:]))
        case _:
            return filled(*shape)
