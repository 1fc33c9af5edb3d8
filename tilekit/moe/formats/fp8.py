"""Weights in 8-bit floats with their scales: the public class, its checks and its loaders."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import cuda.tile as ct
import numpy as np

from ... import arrays, driver
from ...arrays import HOST, NOWHERE, View
from ...arrays.torch_state import needs_op, spec_of
from ...backends.cuda import streams
from ...backends.cuda.transfer import to_host
from ...core.arguments import common_device
from ...core.backend import LARGEST_GRID_SIDE
from ...errors import ArgumentError
from ...ops.plan import Named, Plan, Spec
from ...support import caller
from ..common import checks
from ..common.addressing import divided, indices
from ..common.configs import SORTED
from ..common.sorting import Sorting
from . import fp8_quantizer, fp8_rounding
from .base import Format, Stack
from .fp8_quantizer import GRANULARITIES, scales_shape
from .fp8_rounding import FP8, GROUP
from .loading import GemmTile, Part, Runs, Sums, VectorRows, from_e8m0

SCALE_DTYPES = ("float32", *checks.HALF_FLOATS, "float8_e8m0fnu", "uint8")
_BITS_OF_448, _SAMPLED = 0x7E, 1 << 24
_TERMS = 4
_MOST_NARROW_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Fp8Weights:
    """Stands wherever a stack of weights does. A weight is its value times its scale.

    `values` is float8_e4m3fn `[experts, n, k]`. `scales` is `[experts, ceil(n / 128), ceil(k /
    128)]` for blocks of 128 x 128, `[experts, n]` for rows, or `[experts]`. Halves that were
    quantised apart have `[experts, 2, ceil(n / 256), ceil(k / 128)]`.
    """

    values: Any
    scales: Any

    def __post_init__(self) -> None:
        if not needs_op(self.values):  # a compiled call checks them when it runs
            values = checks.stack("values", self.values, (FP8,))
            _check_halves(values, _checked_scales("scales", self.scales, values))

    @classmethod
    def quantize(cls, weights: Any, per: str = "block", *, stream: Any = None) -> "Fp8Weights":
        """Rounds bf16 or fp16 weights where they live, with a scale per "block", "channel" or
        "expert". The results are of their kind."""
        if needs_op(weights):
            from ...ops import torch_op

            if torch_op.is_checked_now():
                fp8_quantizer.check(spec_of(weights), per)
            return cls(*torch_op.call("moe_quantize", stream, (weights.detach(), per)))
        rounded = fp8_quantizer.quantize(weights, per, stream=stream).arrays
        vars(result := object.__new__(cls)).update(rounded)  # its layout needs no check
        return result


@dataclass(frozen=True)
class Fp8(Format):
    """Its fields say where a weight's scale is. So many `rows` and `columns` share one."""

    name, public_class, parts, own_dtypes, bits = "fp8", Fp8Weights, ("values", "scales"), (FP8,), 8
    plain_scale_byte = 124

    per_expert: int
    row_stride: int = 0
    column_stride: int = 0
    rows: int = 1
    columns: int = 1
    row_split: int = 0
    """If it is not 0, the blocks begin anew at this row."""
    column_split: int = 0
    rounds_input: bool = False
    """The GEMM's rows are rounded to FP8. Otherwise its weights are widened."""
    skips_padding: bool = False
    """Writing the padding of the sorted input would cost more than TMA's slow filling of it."""

    @classmethod
    def check(cls, name: str, weights: Any, dtypes: tuple[str, ...]) -> tuple[Stack, list[View]]:
        values = checks.stack(name, weights.values, (FP8,))
        scales = _checked_scales(f"{name}.scales", weights.scales, values)
        # Kernels see E8M0 as its bytes, since not every GPU has the type.
        dtype = "uint8" if scales.itemsize == 1 else scales.dtype
        spec = Spec(_layouts_of_scales(values.shape)[scales.shape], dtype)
        stack = Stack(name, cls.name, Spec.of(values), checks.is_transposed(values), (spec,))
        return stack, [values, scales]

    @classmethod
    def of(cls, stack: Stack) -> Self:
        (_, n, k), shape = stack.shape, stack.scales[0].shape
        by_row, by_column = (1 if len(shape) == 2 else 0, 1, 0), (0, 1, 0)
        if len(shape) > 2:
            split = (k if stack.is_reversed else n) // 2 if len(shape) == 4 else 0
            by_row, by_column = (shape[-1], GROUP, split), (1, GROUP, 0)
        pairs = zip(
            *((by_column, by_row) if stack.is_reversed else (by_row, by_column)), strict=True
        )
        # FP8 tensor cores want aligned rows of weights. Gradients are never rounded to FP8.
        is_unfit = stack.transposed or stack.is_reversed or k % 16 or k > GROUP * LARGEST_GRID_SIDE
        layout: list[Any] = [number for pair in pairs for number in pair]
        is_narrow = n <= _MOST_NARROW_ROWS and n < k
        return cls(math.prod(shape[1:]), *[*layout, not is_unfit, is_narrow])

    def arrays(self, plan: Plan, stack: Stack, *shape: int) -> tuple[Named, tuple[Named, ...]]:
        fp8_quantizer.require_fp8(plan, stack.name)
        return super().arrays(plan, stack, *shape)

    def prepare_rows(
        self, plan: Plan, sorting: Sorting, x: Named, routes_per_row: int, half: int | None
    ) -> tuple[Named, Named | None, int]:
        if not self.rounds_input:
            return x, None, routes_per_row
        if half is not None:
            return fp8_rounding.round_half(plan, sorting, x, half)
        return fp8_rounding.round_rows(plan, sorting, x, routes_per_row, self.skips_padding)

    @property
    def rounded_columns(self) -> int:
        return GROUP * self.rounds_input

    def rounded_rows(self, plan: Plan, name: str, height: int, k: int) -> tuple[Named, Named]:
        return fp8_rounding.workspaces(plan, name, height, k)

    @property
    def traits(self) -> tuple[str, ...]:
        along_k, rounded = ["scaled along k"] * bool(self.column_stride), ["fp8 input"]
        return "fp8 weights", *along_k, *rounded * self.rounds_input

    @property
    def most_scattered_rows(self) -> int:
        return 32 if self.rounds_input else 64

    @property
    def accumulators(self) -> int:
        return 1 + self.rounds_input

    @property
    def searched_depths(self) -> tuple[int, ...]:
        return (GROUP,) if self.rounds_input else (32, 64)

    def takes_depth(self, depth: int, k: int) -> bool:
        """A step has one scale for each column, and one for each row of a rounded input."""
        return depth == GROUP or (depth < GROUP and (k <= depth or not self.rounds_input))

    def first_sums(self, at: GemmTile, shape: tuple[int, int]) -> Sums:
        zeros = ct.zeros(shape, ct.float32)
        return (zeros, zeros, zeros) if self._defers(at) else zeros

    def decode(self, at: GemmTile, k: int, stored: ct.Tile, scales: Any) -> ct.Tile:
        return stored if self.rounds_input else self._widened(at, k, stored).astype(at.x_dtype)

    def multiply(
        self, at: GemmTile, k: int, part: Part, rows: ct.Tile, w: ct.Tile, acc: Sums
    ) -> Sums:
        """The tensor cores add only one step's FP8 products. The steps are added in float32."""
        if not self.rounds_input:
            return at.mma(rows, w, acc)
        sums = self._added_up(at, acc)
        products = at.mma(rows, w, ct.zeros(sums.shape, ct.float32), True)
        scale = self._scales_of_products(at, k, part)
        if self._defers(at):
            return sums, products, ct.broadcast_to(scale, sums.shape)
        return sums + products * scale

    def scaled(self, at: GemmTile, row: Any, exists: Any, acc: Sums) -> ct.Tile:
        sums = self._added_up(at, acc)
        if self.column_stride == 0:
            live = at.is_active & exists if self.row_stride != 0 else at.is_active
            scale = self._load_scales(at.scales[0], at.expert, row, 0, live)
            sums = sums * (at.by_column(scale) if self.row_stride != 0 else scale)
        return sums

    def store_rounded(self, out: ct.Array, scales: ct.Array, m: int, n: int, rows: ct.Tile) -> None:
        values, scale = fp8_rounding.rounded(rows, out.dtype)
        ct.store(out, (m, n), values)
        ct.store(scales, (n, m), scale.reshape((1, -1)), allow_tma=False)

    def load_runs(self, at: VectorRows, run: ct.Tile) -> Runs:
        scales: tuple[ct.Tile, ...] = ()
        if self.column_stride != 0:
            group = run[None, :] // (GROUP // self.run)
            place = at.scales[0], at.expert[:, None], at.row[:, None], group
            scales = (self._stored_scales(*place, group * GROUP < at.config.k),)
        return at.load_elements(run, self.run), scales

    def terms_of(self, runs: ct.Tile) -> tuple[ct.Tile, ...]:
        shape = *runs.shape[:2], self.run // _TERMS
        return tuple(ct.extract(runs, (0, 0, i), shape) for i in ct.static_iter(range(_TERMS)))

    def values_in(self, at: VectorRows, stored: ct.Tile) -> tuple[ct.Tile, ...]:
        rows = stored.reshape((stored.shape[0], -1))  # with three axes, tileiras converts singly
        return self.terms_of(rows.astype(ct.float32).reshape(stored.shape))

    def scales_of(self, stored: ct.Tile) -> ct.Tile:
        return from_e8m0(stored) if stored.dtype == ct.uint8 else stored.astype(ct.float32)

    def scaled_sums(self, at: VectorRows, sums: ct.Tile) -> ct.Tile:
        if self.column_stride == 0:
            sums *= self._load_scales(at.scales[0], at.expert, at.row, 0, True)
        return sums

    def _defers(self, at: GemmTile) -> bool:
        """The sums then come with the last step's products and their scales, not yet added.

        tileiras waits at once for products that their own step uses. For others it waits in the
        next step, and fetches the scales while the tensor cores work.
        """
        return self.rounds_input and at.tiles.serial

    def _added_up(self, at: GemmTile, acc: Sums) -> ct.Tile:
        return acc[0] + acc[1] * acc[2] if self._defers(at) else acc

    def _scales_of_products(self, at: GemmTile, k: int, part: Part) -> ct.Tile:
        config = at.config
        if config.routes_per_row <= SORTED:
            index = k, at.m * (config.rows // part.height) + part.top // part.height
            scale = ct.load(at.x_scales, index, (1, part.height), latency=at.tiles.latency)
            scale = scale.reshape((part.height,))
        else:
            offsets = k * at.x_scales.shape[1] + max(part.routes, 0) // config.routes_per_row
            scale = at.x_scales.get_raw_memory().load_offset(offsets)
        scale = at.by_row(scale)
        if self.column_stride != 0:
            scale = at.by_column(self._scales_of_step(at, k)) * scale
        return scale

    def _widened(self, at: GemmTile, k: int, w: ct.Tile) -> ct.Tile:
        """In float32, with those scales that vary along the depth."""
        config, tiles, scales, result = at.config, at.tiles, at.scales[0], w.astype(ct.float32)
        if self.column_split != 0:
            row = indices(at.n * tiles.columns, tiles.columns)
            column = indices(k * tiles.depth, tiles.depth)
            block = _past_split(column, self.column_split)[None, :] // GROUP
            mask = (row < config.n)[:, None] & (column < config.k)[None, :]
            result = result * self._load_scales(scales, at.expert, row[:, None], block, mask)
        elif self.columns > 1:
            result = result * self._scales_of_step(at, k)[:, None]
        elif self.column_stride != 0:
            column = indices(k * tiles.depth, tiles.depth)
            scale = self._load_scales(scales, at.expert, 0, column, column < config.k)
            result = result * scale[None, :]
        return result

    def _scales_of_step(self, at: GemmTile, k: int) -> ct.Tile:
        """For each column of the tile, where one scale covers the depth of step `k`."""
        config, BN = at.config, at.tiles.columns
        lane, column = indices(0, BN), k * at.tiles.depth // self.columns

        def of(lanes: Any) -> ct.Tile:
            row, exists = at.rows_of_expert(lanes)
            return self._load_scales(at.scales[0], at.expert, row, column, exists)

        is_split = config.is_gated and not config.is_interleaved
        span = BN if config.is_interleaved and not config.transposed else BN // 2
        is_aligned = is_split if self.row_split != 0 else not (is_split and config.n % span != 0)
        if span <= self.rows and is_aligned:
            # Two scalars, even if they are equal: tileiras then fetches them a step ahead.
            result = ct.where(lane < BN // 2, of(0), of(BN // 2))
        else:
            result = of(lane)
        return result

    def _load_scales(
        self, scales: ct.Array, expert: Any, row: Any, column: Any, mask: Any
    ) -> ct.Tile:
        return self.scales_of(self._stored_scales(scales, expert, row, column, mask))

    def _stored_scales(
        self, scales: ct.Array, expert: Any, row: Any, column: Any, mask: Any
    ) -> ct.Tile:
        """`column` counts scales along a row, and `row` counts weights."""
        offset = expert * self.per_expert
        if self.row_stride != 0:
            offset = (
                offset + divided(_past_split(row, self.row_split), self.rows)[0] * self.row_stride
            )
        if self.column_stride != 0:
            offset = offset + column * self.column_stride
        mask = None if ct.static_eval(mask is True) else mask
        return scales.get_raw_memory().load_offset(offset, mask=mask)


def _past_split(index: Any, split: int) -> Any:
    """As if the first half were padded to whole blocks."""
    return index if split == 0 else index + ct.where(index >= split, -split % GROUP, 0)


def _layouts_of_scales(stack: tuple[int, ...]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Each shape that scales may have, with the simplest that means the same."""
    (experts, n, _), layouts = stack, dict[tuple[int, ...], tuple[int, ...]]()
    blocks, channels, single = (scales_shape(stack, per) for per in GRANULARITIES)
    if n % 2 == 0:
        rows = -(-n // 2 // GROUP)
        halves = (experts, 2, rows, blocks[2])
        layouts[halves] = layouts[experts, 2 * rows, blocks[2]] = (
            halves if n // 2 % GROUP else blocks
        )
    layouts |= dict.fromkeys([(*single, 1, 1), (*single, 1), single], single)
    layouts |= dict.fromkeys([(*channels, 1), channels], channels)
    return layouts | dict.fromkeys([(experts, 1, *blocks[1:]), blocks], blocks)


def _checked_scales(name: str, value: Any, weights: View) -> View:
    view = arrays.require(name, value)
    if view.shape not in _layouts_of_scales(weights.shape):
        blocks, channels, experts = (scales_shape(weights.shape, per) for per in GRANULARITIES)
        raise ArgumentError(
            f"Argument `{name}` has shape {view.shape}, and `{weights.name}` has {weights.shape}."
            f" Pass {blocks} for blocks of {GROUP} x {GROUP}, {channels} for a scale per output"
            f" channel, or {experts} for one per expert."
        )
    axes = ("experts", "halves", "rows", "columns")[: len(view.shape)]
    view = checks.array(name, value, SCALE_DTYPES, axes)
    checks.fits_i32(f"The element count of `{name}`", math.prod(view.shape))
    common_device([weights, view])
    return view


def _check_halves(values: View, scales: View) -> None:
    """Gates and ups that were quantised apart and joined can have the shape of a whole's scales.

    Only the values then tell the two apart: a quantiser brings each block's largest to 448.
    """
    (experts, n, k), half = values.shape, values.shape[1] // 2
    is_ambiguous = n % 2 == 0 and half % GROUP > GROUP // 2
    if not is_ambiguous or scales.shape != scales_shape(values.shape, "block") or not values.span:
        return
    if values.device == NOWHERE:
        return
    as_halves = as_whole = False
    if values.device == HOST or not driver.is_capturing(streams.home(values)):
        sample = replace(
            values, shape=(min(experts, 1 + _SAMPLED // (n * k)), n, k), owner=(values.owner,)
        )
        magnitudes = to_host(sample).view(np.uint8) & 0x7F
        as_whole = _is_scaled_in_blocks(magnitudes)
        as_halves = all(map(_is_scaled_in_blocks, np.split(magnitudes, 2, axis=1)))
    cure = (
        "If its two halves, such as gates and ups, were quantised apart, pass"
        f" scales.reshape({experts}, 2, -1, {scales.shape[2]}). If not, pass scales[:, None]."
    )
    if as_halves and not as_whole:
        raise ArgumentError(f"Argument `values` was not quantised whole, as `scales` says. {cure}")
    if as_halves == as_whole:
        caller.warn(f"`values` has {n} rows, and is taken to have been quantised whole. {cure}")


def _is_scaled_in_blocks(magnitudes: np.ndarray) -> bool:
    for axis in (2, 1):
        magnitudes = np.maximum.reduceat(magnitudes, range(0, magnitudes.shape[axis], GROUP), axis)
    return bool(np.isin(magnitudes, (0, _BITS_OF_448)).all())
