"""Read-modify-write on flat memory. Updates of one element apply in the order given."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from ...ir.elements import BF16, F32, Array, Element
from ..floats import flush, narrow, widen

_UFUNCS = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "addf": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "umax": np.maximum,
    "umin": np.minimum,
}
_CROWD = 32
"""An element with more updates than this gets a pass of its own."""


class Update:
    """One kind of atomic, on bits. Operands are (value,), or (expected, value) for "cas"."""

    def __init__(self, mode: str, element: Element) -> None:
        self.mode, self.element = mode, element

    def apply(self, memory: Array, offsets: Array, *operands: Array) -> Array:
        """Updates memory and returns the value that each update found."""
        if len(offsets) <= 1:
            found = memory[offsets]
            memory[offsets] = self._once(found, *operands)
            return found
        # NumPy sorts 16-bit keys by radix, which is several times faster.
        order = np.argsort(
            offsets.astype(np.uint16) if len(memory) <= 1 << 16 else offsets, kind="stable"
        )
        ordered = offsets[order]
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        counts = np.diff(starts, append=len(order))
        found = np.empty(len(order), memory.dtype)
        crowded = counts > _CROWD
        for start, count in zip(starts[crowded], counts[crowded], strict=True):
            lanes, cell = order[start : start + count], ordered[start : start + 1]
            history = self._history(memory[cell], *(operand[lanes] for operand in operands))
            found[lanes], memory[cell] = history[:-1], history[-1]
        starts, ends = starts[~crowded], (starts + counts)[~crowded]
        while len(starts):
            lanes, cells = order[starts], ordered[starts]
            found[lanes] = old = memory[cells]
            memory[cells] = self._once(old, *(operand[lanes] for operand in operands))
            unfinished = starts + 1 < ends
            starts, ends = starts[unfinished] + 1, ends[unfinished]
        return found

    def apply_unread(self, memory: Array, offsets: Array, *operands: Array) -> None:
        """As `apply`, and far faster, where nothing reads what the updates found."""
        element = self.element
        may_flush = element is F32 and (_may_flush(operands[0]) or _may_flush(memory[offsets]))
        if self.mode not in _UFUNCS or may_flush:
            self.apply(memory, offsets, *operands)
        elif element.format and element.bits == 16:
            np.add.at(sums := memory.view(_native(element)), offsets, operands[0].view(sums.dtype))
            memory[offsets] = _canonical(sums[offsets], element)
        else:
            dtype = memory.dtype if self.mode in ("umax", "umin") else element.dtype
            _UFUNCS[self.mode].at(memory.view(dtype), offsets, operands[0].view(dtype))

    def _once(self, old: Array, *operands: Array) -> Array:
        if self.mode == "cas":
            return np.where(old == operands[0], operands[1], old)
        if self.mode == "xchg":
            return operands[0]
        return self._on_numbers(_UFUNCS[self.mode], old, operands[0])

    def _history(self, first: Array, *operands: Array) -> Array:
        """Every value that one element takes, beginning with `first`."""
        if self.mode == "cas":
            swaps = zip(*(operand.tolist() for operand in operands), strict=True)
            values = accumulate(
                swaps, lambda old, swap: swap[1] if old == swap[0] else old, initial=first.item()
            )
            return np.array(list(values), first.dtype)
        history = np.concatenate([first, operands[0]])
        if self.mode == "xchg":
            return history
        if self.mode == "addf" and self.element.bits == 16:  # each sum is rounded before the next
            sums = np.add.accumulate(history.view(_native(self.element)))
            return np.concatenate([first, _canonical(sums[1:], self.element)])
        ufunc = _UFUNCS[self.mode]
        return self._on_numbers(
            lambda values: ufunc.accumulate(values, dtype=values.dtype), history
        )

    def _on_numbers(self, function: Callable[..., Array], *bits: Array) -> Array:
        element = self.element
        stored = [values.view(element.dtype) for values in bits]
        if self.mode in ("umax", "umin"):
            result = function(*bits)
        elif element is F32:  # the hardware's float32 atomic add flushes subnormals
            result = flush(function(*map(flush, stored)))
        elif element.format:
            result = narrow(function(*(widen(values, element) for values in stored)), element)
        else:
            result = function(*stored)
        return result.view(bits[0].dtype)


def _may_flush(bits: Array) -> bool:
    """Sums of float32 numbers that are 0 or at least 2^-100 are never subnormal."""
    return bool(((bits << 1) - 1 < 27 << 24).any())


def _native(element: Element) -> Any:
    if element is not BF16:
        return np.float16
    import ml_dtypes  # version 0.7 takes a second to import

    return ml_dtypes.bfloat16


def _canonical(values: Array, element: Element) -> Array:
    """As stored, with the NaN that `narrow` gives."""
    bits = values.view(np.uint16)
    return np.where(bits & 0x7FFF > 0x7F80, np.uint16(0x7FFF), bits) if element is BF16 else bits
