"""Array dtypes, named as cuTile names them."""

import re
from functools import cache
from typing import Any

import numpy as np

from .. import symbolic
from ..errors import ArgumentError

ITEMSIZES = {
    "bool_": 1,
    **{f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
    **{"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8},
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e5m2", "e8m0fnu", "e5m3fnu")},
}


def name_of(dtype: Any) -> str | None:
    """The name of any library's dtype, or None if no array can have it."""
    dtype = symbolic.concrete(dtype)
    if isinstance(dtype, np.dtype):
        return _name_of_numpy(dtype)
    if name := _known(re.sub(r"^\w+\.", "", str(dtype))):  # it may begin with its module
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


def require(name: str, dtype: Any) -> str:
    if found := name_of(dtype):
        return found
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        cure = f"It is big-endian: pass {name}.astype({name}.dtype.newbyteorder('='))"
    elif "float4" in str(dtype):
        cure = "Pass 4-bit floats packed as uint8, and read them with ct.unpack_from_bytes"
    else:
        cure = f"Convert it with astype to one of: {', '.join(ITEMSIZES)}"
    raise ArgumentError(f"Argument `{name}` has dtype {dtype}, which cuTile does not take. {cure}.")
