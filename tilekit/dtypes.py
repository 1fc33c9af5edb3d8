"""Array dtypes, named as cuTile names them."""

import sys
from functools import cache
from typing import Any

import numpy as np

ITEMSIZES = {
    "bool_": 1,
    **{f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
    **{"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8},
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e5m2", "e8m0fnu", "e5m3fnu")},
}


def name_of(dtype: Any) -> str | None:
    """The name of a NumPy, torch or cuTile dtype, or None if no array can have it."""
    if isinstance(dtype, np.dtype):
        return _name_of_numpy(dtype)
    if name := _known(str(dtype).removeprefix("torch.")):
        return name
    try:
        return _name_of_numpy(np.dtype(dtype)) if isinstance(dtype, str | type) else None
    except TypeError:
        return None


def _known(name: str) -> str | None:
    name = "bool_" if name == "bool" else name
    return name if name in ITEMSIZES else None


@cache
def _name_of_numpy(dtype: np.dtype[Any]) -> str | None:
    return _known(dtype.name) if dtype.isnative else None


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(getattr(np, name))
    import ml_dtypes  # slow to import, and a server of torch tensors never needs it

    return np.dtype(getattr(ml_dtypes, name))


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name.removesuffix("_"))
