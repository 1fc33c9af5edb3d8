"""How far a right result may be from the exact one, worked out without a tolerance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .rounding import spacing
from .values import finfo, is_float

_NARROW_ULPS, _WIDE_ULPS = 1.5, 16
"""For the result's own rounding. float32 has room for what a GPU approximates."""
_LOCAL, _TYPICAL = 2, 5
"""An element's error may be so many times its own estimate, plus so many times the typical one."""


def bits_of(dtypes: Sequence[np.dtype[Any]]) -> int:
    """The mantissa of the narrowest float among them."""
    return min((finfo(own).nmant for own in dtypes if is_float(own)), default=52)


class Allowance:
    """For one output. `exact` is the reference's in float64, and `plain` in the operands' dtypes.

    A right result is off by its own rounding, by as much as the plain reference is, and by the
    noise of the arithmetic that made it. It needs `bits` of mantissa, and at most `most_bits`.
    """

    def __init__(
        self,
        ours: np.ndarray,
        exact: np.ndarray,
        plain: np.ndarray | None,
        bits: int,
        most_bits: int,
    ) -> None:
        self._is_float = is_float(ours.dtype) or is_float(exact.dtype)
        self._ours, self._is_right = ours, ours == exact
        if plain is not None and plain.shape == ours.shape:
            self._is_right |= (ours == plain) | ((ours != ours) & (plain != plain))
        if not self._is_float:
            self._errors, self._allowed = np.ones(ours.shape), np.zeros(ours.shape)
            return
        due, own = exact.astype(np.float64), ours.dtype if is_float(ours.dtype) else np.float64
        info = finfo(own)
        self._ours = ours.astype(np.float64)
        self._is_right |= (ours != ours) & (due != due)
        precision = min(max(info.nmant, bits), bits_of([exact.dtype]), most_bits)
        self._steps = spacing(due, precision, info.minexp)
        # A GPU may flush a factor that is below the normal numbers to zero.
        flushed = np.finfo(np.float32 if precision <= 23 else np.float64).tiny * 2.0**24
        self._allowed = flushed + self._steps * (_NARROW_ULPS if precision < 23 else _WIDE_ULPS)
        if plain is not None and plain.shape == ours.shape:
            rounded = spacing(due, bits_of([plain.dtype]), info.minexp) / 2
            self._allowed += _estimate(np.abs(plain.astype(np.float64) - due) - rounded)
        self._base, self._spread = self._allowed, np.zeros(ours.shape)
        overflowed = np.isinf(self._ours) & (np.sign(self._ours) == np.sign(due))
        capped = np.sign(due) * np.maximum(np.abs(due), float(info.max))
        errors = np.abs(np.where(overflowed, capped, self._ours) - due)
        self._errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

    def add_noise(self, other: np.ndarray) -> None:
        """Takes the same output from a run with other roundings."""
        if not self._is_float:
            self._is_right |= other != self._ours
            return
        moved = np.abs(other.astype(np.float64) - self._ours) - self._steps
        self._spread = np.fmax(self._spread, moved)
        self._allowed = self._base + _estimate(self._spread)

    def excess(self) -> np.ndarray:
        """For each element, its error over what is allowed, or 0 if it is within that."""
        is_right = self._is_right | (self._errors <= self._allowed)
        return np.where(is_right, 0, np.nan_to_num(self._errors / self._allowed, nan=np.inf))

    def allowed(self, index: tuple[int, ...]) -> float:
        return float(np.asarray(self._allowed)[index])


def _estimate(errors: np.ndarray) -> np.ndarray:
    """One element's error may be small by luck."""
    errors = np.nan_to_num(np.maximum(errors, 0), posinf=0)
    return _LOCAL * errors + _TYPICAL * np.sqrt(np.sum(errors**2) / max(errors.size, 1))
