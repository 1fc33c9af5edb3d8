"""How far two results may differ: `rtol` times an element's magnitude, plus `atol`.

An element's rounding error scales with the terms that were added up in it, however well they
cancel. So without an `atol`, a share of the typical magnitude around the element takes its place.
Fill values, such as a mask's -1e9, are not typical.
"""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..arrays import View
from ..errors import ArgumentError

SAME_KERNEL = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""The default `rtol` for two runs of one specialization."""
OTHER_CONFIG = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
"""That for two configurations, whose tiles add up in different orders."""
_FP8 = 0.25
FILLS, FILL_WIDTH, OUTLIER = 2, 1 / 16, 8
"""The largest magnitude and those close below it may be a fill, and so may the next. No fill counts
for more than `OUTLIER` times the median of the rest."""


class Bounds(NamedTuple):
    rtol: float
    atol: float
    share_of_typical: float


def allowed_gap(bounds: Bounds, magnitude: Any, typical: Any) -> Any:
    """For NumPy arrays and for tiles."""
    return bounds[0] * magnitude + bounds[1] + bounds[2] * typical


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    ignored: tuple[str, ...] = ()

    def checked(self) -> "Tolerance":
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if not (value is None or (isinstance(value, Real) and float(value) >= 0)):
                raise ArgumentError(f"`{name}` is {value!r}. Pass a non-negative number, or None.")
        return self

    def covers(self, view: View) -> bool:
        name = view.name
        return not any(name == n or name.startswith((f"{n}[", f"{n}.")) for n in self.ignored)

    def bounds(self, dtype: str, defaults: dict[str, float]) -> Bounds:
        default = defaults.get(dtype, _FP8) if "float" in dtype else 0.0
        rtol = default if self.rtol is None else float(self.rtol)
        if self.atol is not None:
            return Bounds(rtol, float(self.atol), 0.0)
        # Between configurations, a given `rtol` also sets the share. Between runs it does not.
        return Bounds(rtol, 0.0, rtol if defaults is OTHER_CONFIG else default)

    def excess(
        self, a: np.ndarray, b: np.ndarray, defaults: dict[str, float] = SAME_KERNEL
    ) -> np.ndarray:
        """How far each pair of elements is beyond the tolerance."""
        bounds = self.bounds(a.dtype.name, defaults)
        with np.errstate(all="ignore"):
            x, y = a.astype(np.float64), b.astype(np.float64)
            if "float" in a.dtype.name:
                same, gap = (x == y) | (np.isnan(x) & np.isnan(y)), np.abs(x - y)
            else:  # float64 would round the integers before their difference
                high, low = (pick(a, b).astype(np.uint64) for pick in (np.maximum, np.minimum))
                same, gap = a == b, (high - low).astype(np.float64)
            typical = _typical(np.abs(x[np.isfinite(x)])) if bounds.share_of_typical else 0
            beyond = np.maximum(gap - allowed_gap(bounds, np.abs(x), typical), 0)
        return np.where(same, 0, np.where(np.isfinite(gap), beyond, np.inf))


def _typical(magnitudes: np.ndarray) -> float:
    if not (rest := magnitudes[magnitudes > 0]).size:
        return 0.0
    for _ in range(FILLS):
        lower = rest[rest < rest.max() * (1 - FILL_WIDTH)]
        rest = lower if lower.size else rest
    return min(float(np.median(magnitudes)), OUTLIER * float(np.median(rest)))
