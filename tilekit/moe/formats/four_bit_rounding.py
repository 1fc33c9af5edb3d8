"""Rounds weights to any 4-bit format, and widens them again."""

import math
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct

from ...arrays import dtypes, parse_stream
from ...arrays.torch_state import needs_op, spec_of
from ...core.backend import LARGEST_GRID_SIDE
from ...errors import ArgumentError
from ...kernel import tile_kernel
from ...ops.operation import Operation
from ...ops.plan import Plan, Spec
from ...ops.running import Request, Runner
from ..common import checks
from ..common.addressing import ZERO, indices
from . import dense
from .base import FORMATS, Stack
from .four_bit import WORD, FourBit, nibble_shifts, require_groups

_ROWS, _COLUMNS = 16, 256
_LEAST_GLOBAL_SCALE = 2.0**-116
"""Times the least scale of a group, it is still a normal float32."""
_DTYPES = (*checks.HALF_FLOATS, "float32")


class FourBitWeights:
    """What the public classes share."""

    def __post_init__(self) -> None:
        format = dense.format_of(self)
        if not needs_op(format.arrays_of(self)[0]):  # a compiled call checks them when it runs
            format.check(format.parts[0], self, checks.HALF_FLOATS)

    def dequantize(self, dtype: Any = "bfloat16", *, stream: Any = None) -> Any:
        """The weights as `[experts, n, k]` in bf16, fp16 or float32, in an array of their kind."""
        format = dense.format_of(self)
        if not needs_op((arrays := format.arrays_of(self))[0]):
            return unpack(self, dtype, stream=stream).arrays["out"]
        from ...ops import torch_op

        name = str(dtype).removeprefix("torch.")
        if torch_op.is_checked_now():
            check_unpack(format.from_arrays([*map(spec_of, arrays)]), dtype)
        return torch_op.call(
            "moe_unpack", stream, ([a.detach() for a in arrays], format.name, name)
        )

    @classmethod
    def _rounded(cls, weights: Any, group: int, stream: Any) -> Any:
        name = next(own.name for own in FORMATS.values() if issubclass(cls, own.public_class or ()))
        if not needs_op(weights):
            return cls(*pack(weights, name, group, stream))
        from ...ops import torch_op

        if torch_op.is_checked_now():
            pack_results(spec_of(weights), name, group)
        return cls(*torch_op.call("moe_pack", stream, (weights.detach(), name, group)))


def pack_results(weights: Any, name: str, group: int) -> list[Spec]:
    """Checks the call. A `group` of 0 is a whole row."""
    format: Any = FORMATS[name]
    stack, _ = dense.checked("weights", checks.stack("weights", weights))
    checks.count("len(weights)", stack.shape[0], LARGEST_GRID_SIDE)
    require_groups("weights", stack.shape[2], group or WORD)
    return format.stored_as(stack.shape, stack.values.dtype, group)


def pack(weights: Any, name: str, group: int, stream: Any, joined: bool = False) -> list[Any]:
    """The results are allocated here, since the kernel sees them in other dtypes."""
    specs, view = pack_results(weights, name, group), checks.stack("weights", weights)
    place, own = (view.array, view.device), None if joined else parse_stream(stream)
    results = [view.library.allocate(*place, spec.shape, spec.dtype, own) for spec in specs]
    _pack(weights, FORMATS[name].from_arrays(results), stream=stream, joined=joined)
    return results


def _check_pack(weights: Any, results: Any) -> Request:
    (source, views), (stack, own) = dense.checked("weights", weights), dense.checked("out", results)
    return Request(Pack(source.values, source.transposed, stack), 1, [*views, *own])


def check_unpack(weights: Any, dtype: Any) -> Request:
    if (name := dtypes.name_of(dtype)) not in _DTYPES:
        raise ArgumentError(f"Argument `dtype` is {dtype!r}. Pass {' or '.join(_DTYPES)}.")
    stack, views = dense.checked("weights", weights)
    checks.count("len(weights)", stack.shape[0], LARGEST_GRID_SIDE)
    return Request(Unpack(stack, str(name)), 1, views)


_pack, unpack = Runner(_check_pack), Runner(check_unpack)


@dataclass(frozen=True)
class Pack(Operation):
    name = "moe.pack"
    weights: Spec
    transposed: bool
    out: Stack

    def fill(self, plan: Plan, tokens: int) -> None:
        (experts, n, k), format = self.out.shape, self.out.format
        assert isinstance(format, FourBit)
        stored = (experts, k, n) if self.transposed else (experts, n, k)
        weights, (values, scales) = (
            plan.array("weights", self.weights, *stored),
            format.arrays(plan, self.out),
        )
        constants = format, self.transposed
        if format.global_scales:
            plan.launch(find_global_scales, (experts,), weights, scales[1], *constants, early=False)
        grid = -(-n // _ROWS), experts
        plan.launch(pack_rows, grid, weights, values, scales, *constants, early=False)


@dataclass(frozen=True)
class Unpack(Operation):
    name = "moe.unpack"
    weights: Stack
    dtype: str

    def fill(self, plan: Plan, tokens: int) -> None:
        stack = self.weights
        out = plan.array("out", self.dtype, *stack.shape)
        stack.format.widen(plan, stack, out, range(stack.shape[0]))


def _load(weights: ct.Array, index: tuple[int, int, int], TRANSPOSED: bool) -> ct.Tile:
    order = (0, 2, 1) if TRANSPOSED else "C"
    own = ct.load(weights, index, (1, _ROWS, _COLUMNS), order=order, padding_mode=ZERO)
    return own.reshape((_ROWS, _COLUMNS)).astype(ct.float32)


def _magnitudes(values: ct.Tile) -> ct.Tile:
    """`max` would pass over a NaN, which must spoil its scale."""
    return ct.where(ct.isnan(values), math.inf, abs(values))


@tile_kernel
def find_global_scales(
    weights: ct.Array, out: ct.Array, format: ct.Constant[FourBit], TRANSPOSED: ct.Constant[bool]
) -> None:
    across, largest = ct.cdiv(format.k, _COLUMNS), ct.zeros((_ROWS, _COLUMNS), ct.float32)
    for step in range(ct.cdiv(format.height, _ROWS) * across):
        own = abs(_load(weights, (ct.bid(0), step // across, step % across), TRANSPOSED))
        largest = max(largest, ct.where(own < math.inf, own, 0))
    scale = ct.max(largest) / (format.largest * format.largest_scale)
    ct.store(out, (ct.bid(0),), max(scale, _LEAST_GLOBAL_SCALE))


@tile_kernel(do_not_specialize="scales")
def pack_rows(
    weights: ct.Array,
    values: ct.Array,
    scales: tuple[ct.Array, ...],
    format: ct.Constant[FourBit],
    TRANSPOSED: ct.Constant[bool],
) -> None:
    tile, expert, STEPS = ct.bid(0), ct.bid(1), ct.cdiv(format.k, _COLUMNS)
    GROUPS = 1 if format.group == format.k else _COLUMNS // format.group
    factors = format.factors(scales, expert, indices(tile * _ROWS, _ROWS))
    factor = 1.0 if factors is None else factors[:, None, None]
    largest = ct.zeros((_ROWS, GROUPS, 1), ct.float32)
    for step in range(STEPS if GROUPS == 1 else 0):
        own = _magnitudes(_load(weights, (expert, tile, step), TRANSPOSED))
        largest = max(largest, ct.max(own, axis=1, keepdims=True)[:, :, None])
    for step in range(STEPS):
        groups = _load(weights, (expert, tile, step), TRANSPOSED).reshape((_ROWS, GROUPS, -1))
        peak = max(largest, ct.max(_magnitudes(groups), axis=2, keepdims=True))
        stored = format.stored_scales_for(peak / factor / format.largest, scales[0].dtype)
        ct.store(
            scales[0], (expert, tile, step if GROUPS > 1 else 0), stored.reshape((1, _ROWS, GROUPS))
        )
        scale = format.scales_of(stored) * factor
        codes = format.codes_for(ct.where(scale > 0, groups / scale, 0))
        words = ct.sum(codes.reshape((_ROWS, -1, WORD)) << nibble_shifts(), axis=2)
        ct.store(values, (expert, tile, step), words[None, :, :])
