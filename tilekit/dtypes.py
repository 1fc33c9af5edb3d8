"""Array dtypes, named as cuTile names them."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

_NATIVE = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e5m3fnu"

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(module, name))
    for module, names in ((np, _NATIVE), (ml_dtypes, _EXTENDED))
    for name in names.split()
    if hasattr(module, name)
}
_NAMES: dict[Any, str] = {dtype: name for name, dtype in NUMPY.items()}


def name_of(dtype: Any) -> str | None:
    """The name of a NumPy, torch or cuTile dtype, or None if no array can have it."""
    if isinstance(dtype, np.dtype):
        return _NAMES.get(dtype)
    text = str(dtype).removeprefix("torch.")
    if (name := "bool_" if text == "bool" else text) in NUMPY:
        return name
    try:
        return _NAMES.get(np.dtype(dtype)) if isinstance(dtype, str | type) else None
    except TypeError:
        return None


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name.removesuffix("_"))
