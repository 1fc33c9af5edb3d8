"""The warm path for torch tensors: recognise a call seen before, patch its addresses, launch."""

import os
import struct
from collections.abc import Callable
from enum import Enum
from itertools import combinations
from threading import get_ident
from typing import Any, NamedTuple

import cuda.tile as ct

from .. import modes
from ..arguments import ALIGNMENT, Arguments
from ..arrays import View, is_tensor
from ..parameters import Parameters
from ..specialization import Specialization, totals
from . import streams
from .packing import Packed

_MOST_SHORTCUTS = 4096
_LOW_BITS = ALIGNMENT - 1
_tensor_types: set[type] = set()


class _Shortcut(NamedTuple):
    packed: Packed
    current_stream: Callable[[int], int]
    overlaps: list[tuple[int, int, int, int, bool]]
    """Two variables, the range of their difference in which they overlap, and whether they do."""
    needs_freeze: bool
    """It runs another key's code, which only `frozen` allows."""


class Shortcuts:
    def __init__(self, parameters: Parameters) -> None:
        self.known: dict[tuple[Any, ...], _Shortcut] = {}
        self._constant = [rule.constant for rule in parameters.rules]

    def _read(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]] | None:
        """What decides the key and the fixed parameters, and the values that are free to change."""
        # A shortcut is rewritten for each launch, so threads do not share them.
        traits: list[Any] = [get_ident()]
        variables = []
        for arg, constant in zip(args, self._constant):  # noqa: B905  (strict costs 0.2 µs)
            kind = type(arg)
            if kind in _tensor_types:
                address = arg.data_ptr()
                variables.append(address)
                traits += arg.dtype, arg.shape, arg.stride(), arg.get_device(), address & _LOW_BITS
            elif kind is int or kind is bool:
                if constant:
                    traits += kind, arg
                else:
                    variables.append(arg)
                    traits += kind, not arg & _LOW_BITS
            elif kind is float:
                if constant:
                    traits.append(arg.hex())
                else:
                    variables.append(arg)
                    traits.append(kind)
            elif arg is None or isinstance(arg, str | Enum | ct.DType):
                traits += kind, arg
            else:
                return None
        return tuple(traits), variables

    def launch(
        self, grid: tuple[int, int, int], stream: streams.Stream | None, args: tuple[Any, ...]
    ) -> bool:
        """False if the call needs the general path, which also explains anything wrong with it."""
        if modes.current.get() is not modes.DEFAULT or 0 in grid:
            return False
        if os.environ.get("TILEKIT_BACKEND", "cuda") != "cuda":
            return False
        try:
            traits, variables = self._read(args) or ((), [])
            packed, current_stream, overlaps, needs_freeze = self.known[traits]
            for first, second, low, high, expected in overlaps:
                if (low < variables[second] - variables[first] < high) is not expected:
                    return False
            if needs_freeze and not modes.freezes:
                return False
            if stream is None:
                handle = current_stream(packed.device)
            elif stream.device is None or stream.device == packed.device:
                handle = stream.handle
            else:
                return False
            packed.fill(packed.memory, 0, *grid, 1, 1, 1, handle, *variables)
        except (KeyError, RuntimeError, OverflowError, struct.error):
            return False
        packed.launch()
        totals.hits += 1
        return True

    def learn(self, args: tuple[Any, ...], arguments: Arguments, used: Specialization) -> None:
        current_stream = streams.current_of(arguments.views[0])
        if not current_stream or not all(is_tensor(view.owner) for view in arguments.views):
            return
        _tensor_types.update(type(view.owner) for view in arguments.views)
        if (read := self._read(args)) is None:
            return
        views = [(i, v) for i, v in enumerate(arguments.values) if isinstance(v, View) and v.span]
        overlaps = [
            (i, j, -b.span, a.span, -b.span < b.address - a.address < a.span)
            for (i, a), (j, b) in combinations(views, 2)
        ]
        packed = Packed(used.loaded[arguments.device], arguments.device, arguments.values)
        if len(self.known) >= _MOST_SHORTCUTS:
            self.known.clear()
        self.known[read[0]] = _Shortcut(packed, current_stream, overlaps, used.key != arguments.key)
