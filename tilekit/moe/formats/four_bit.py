"""What the 4-bit formats share: eight weights in a word, with a scale for each group along k.

Kernels read a checkpoint's arrays in place, the earlier k in the lower nibble.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import cuda.tile as ct

from ...arrays import ALIGNMENT, View, dtypes
from ...core.arguments import common_device
from ...errors import ArgumentError
from ...ops.plan import Named, Plan, Spec, tall_grid
from ..common import checks, planes
from ..common.addressing import ZERO, indices
from ..common.configs import FULL_ROWS, SORTED, GemmConfig, Tiles
from ..common.planes import LONGEST_PERIOD
from ..common.sorting import BLOCK_TABLES, Sorting
from . import four_bit_scales
from .base import Format, Stack
from .four_bit_copies import ORDERED_ROWS, order_in_planes, unpack_tiles
from .loading import GemmTile, Runs, VectorRows
from .scale_words import WORD_BYTES

WORD = 8
"""The weights in a uint32."""
_WIDENED_TILE = 16, 256
_LEAST_WIDENED_ROWS, _LEAST_WIDENED_ROWS_IN_REVERSE = 700, 3
_FEW_SCALE_BYTES, _MANY_SCALE_BYTES = 256, 512
"""In a row. Preloaded scales take shared memory from a tile's steps, twice if it can shrink."""
_MOST_ROWS_WITHOUT_A_COPY = 32
"""Taller blocks gain more from TMA than an aligned copy of the scales costs."""
_LEAST_SORTED_HEIGHT = 2048
"""With so many columns, full blocks gain more from TMA than a sorted copy of the input costs."""


@dataclass(frozen=True)
class FourBit(Format):
    """An expert is stored as [`height`, `k`], and `group` weights of a row share a scale."""

    bits = 4
    largest: ClassVar[float]
    """A quantiser brings a group's largest magnitude to about this."""
    largest_scale: ClassVar[float] = 0.0
    """With global scales, it brings an expert's largest scale to this."""

    height: int
    k: int
    group: int
    scales_dtype: str
    is_reversed: bool
    has_aligned_scales: bool
    """Each row of them begins where TMA can load it."""
    global_scales: int = 0
    """How many an expert has."""

    # What each format says

    @classmethod
    def stored_as(cls, shape: tuple[int, ...], dtype: str, group: int) -> list[Spec]:
        """The arrays that `quantize` gives, for weights of that shape and dtype."""
        raise NotImplementedError

    def planes_of(self, at: GemmTile, words: ct.Tile) -> tuple[ct.Tile, ...]:
        """Four tiles of words, each of which holds two 16-bit floats, not yet scaled."""
        raise NotImplementedError

    def scaled_pairs(self, at: GemmTile, pairs: ct.Tile, scales: ct.Tile, spread: Any) -> ct.Tile:
        """The weights of those planes. `spread` gives each its element of a tile like `scales`."""
        raise NotImplementedError

    def values_of(self, codes: ct.Tile) -> ct.Tile:
        """Each one's lowest nibble as float32, like `scales_of`."""
        raise NotImplementedError

    def codes_for(self, values: ct.Tile) -> ct.Tile:
        """The nearest, as uint32."""
        raise NotImplementedError

    def stored_scales_for(self, wanted: ct.Tile, dtype: ct.DType) -> ct.Tile:
        raise NotImplementedError

    def factors(self, scales: tuple[ct.Array, ...], expert: int, row: ct.Tile) -> Any:
        """What multiplies whole rows, if anything."""
        return None

    # At the public call

    @classmethod
    def group_scales(
        cls, name: str, scales: Any, dtypes: tuple[str, ...], values: View, k: int, group: int
    ) -> View:
        require_groups(name, k, group)
        view = checks.array(f"{name}.scales", scales, dtypes, ("experts", "out_features", "groups"))
        reason = f"one for each {group} weights of `{name}`, neither padded nor swizzled"
        checks.shape(view, (*values.shape[:2], k // group), reason)
        return view

    @classmethod
    def stack_of(cls, name: str, values: View, k: int, *scales: View) -> tuple[Stack, list[View]]:
        """Of arrays whose dtypes and shapes are checked."""
        if values.address % WORD_BYTES:
            raise ArgumentError(
                f"Argument `{values.name}` is not aligned to {WORD_BYTES} bytes. Pass a copy."
            )
        checks.fits_i32(f"The in_features dimension of `{name}`", planes.padded(k))
        common_device([values, *scales])
        spec = Spec(
            (*values.shape[:2], k), "uint32", ALIGNMENT if values.is_aligned else WORD_BYTES
        )
        return Stack(name, cls.name, spec, scales=(*map(Spec.of, scales),)), [values, *scales]

    @classmethod
    def in_features(cls, values: Any) -> int:
        return math.prod(values.shape[2:]) * values.element_size() * 2

    # In a plan

    @classmethod
    def of(cls, stack: Stack) -> Self:
        (_, height, k), (scales, *others) = stack.shape, stack.scales
        height, k = (k, height) if stack.is_reversed else (height, k)
        itemsize = dtypes.ITEMSIZES[scales.dtype]
        return cls(
            height,
            k,
            group=k // scales.shape[2],
            scales_dtype="uint8" if itemsize == 1 else scales.dtype,  # not every GPU has FP8
            is_reversed=stack.is_reversed,
            has_aligned_scales=math.gcd(scales.alignment, scales.shape[2] * itemsize) == ALIGNMENT,
            global_scales=sum(math.prod(own.shape[1:]) for own in others),
        )

    def arrays(self, plan: Plan, stack: Stack, *shape: int) -> tuple[Named, tuple[Named, ...]]:
        names, (scales, *others) = self.names_for(stack.name), stack.scales
        *outer, k = shape or stack.shape
        seen = Spec(scales.shape, self.scales_dtype, scales.alignment)
        own = (*map(plan.array, names[1:], (seen, *others)),)
        return plan.array(names[0], stack.values, *outer, k // WORD), own

    @property
    def scales_whole_rows(self) -> bool:
        """Whether the scales wait for the finished sums."""
        return False

    @property
    def _has_tiled_scales(self) -> bool:
        return not (self.is_reversed or self.scales_whole_rows)

    def copies_scales(self, rows: int) -> bool:
        return self._needs_realigning and rows > _MOST_ROWS_WITHOUT_A_COPY

    @property
    def _needs_realigning(self) -> bool:
        return self._has_tiled_scales and not self.has_aligned_scales

    def prepare_scales(
        self, plan: Plan, sorting: Sorting, tiles: Tiles, scales: tuple[Named, ...], *shape: int
    ) -> tuple[tuple[Named | None, ...], Named | None]:
        if not self._has_tiled_scales:
            return scales, None
        own = plan.array(scales[0], plan.arrays[scales[0]], *shape[:-1], self.k // self.group)
        if self._needs_realigning:
            own = four_bit_scales.realigned(self, plan, sorting, tiles, own)
        return (None, *scales[1:]), own

    @property
    def takes_planes(self) -> bool:
        return not self.is_reversed

    def prepare_rows(
        self, plan: Plan, sorting: Sorting, x: Named, routes_per_row: int, half: int | None
    ) -> tuple[Named, Named | None, int]:
        if self.is_reversed or routes_per_row == SORTED:
            return x, None, routes_per_row
        (height, k), dtype = plan.arrays[x].shape, plan.arrays[x].dtype
        is_tall = sorting.rows == FULL_ROWS and self.height >= _LEAST_SORTED_HEIGHT
        is_sorted = is_tall and routes_per_row > SORTED
        height = sorting.slots if is_sorted else height
        out = plan.workspace(f"{x}_in_planes", dtype, height, planes.padded(k))
        grid = tall_grid(planes.padded(k) // LONGEST_PERIOD, height, ORDERED_ROWS)
        order = (*BLOCK_TABLES, routes_per_row) if is_sorted else (None, None, 1)
        plan.launch(order_in_planes, grid, x, out, *order, k, planes.period(sorting.rows))
        return out, None, SORTED if is_sorted else routes_per_row

    @property
    def traits(self) -> tuple[str, ...]:
        row_bytes = self.k // self.group * dtypes.ITEMSIZES[self.scales_dtype]
        # Others take conversions or a second product in each step, at least with bf16 inputs.
        is_plain = self.scales_dtype in ("uint8", "bfloat16") and not self.global_scales
        scales = {
            "few scales": row_bytes <= _FEW_SCALE_BYTES,
            "many scales": row_bytes > _MANY_SCALE_BYTES,
            "unaligned scales": self._needs_realigning,
            "plain scales": is_plain and self._has_tiled_scales,
        }
        return (
            "4-bit weights",
            f"{self.name} in groups of {self.group}",
            *filter(scales.get, scales),
        )

    @property
    def least_widened_rows(self) -> int:
        """The GEMM unpacks a weight again for each block, and backwards it does that slowly."""
        return _LEAST_WIDENED_ROWS_IN_REVERSE if self.is_reversed else _LEAST_WIDENED_ROWS

    def widen(self, plan: Plan, stack: Stack, out: Named, experts: range) -> None:
        rows, columns = _WIDENED_TILE
        grid = -(-self.height // rows) * -(-self.k // columns), len(experts)
        arrays = *self.arrays(plan, stack), out
        plan.launch(unpack_tiles, grid, *arrays, experts[0], self, rows, columns, early=False)

    @property
    def searched_depths(self) -> tuple[int, ...]:
        return (32, 64) if self.is_reversed else (LONGEST_PERIOD, 2 * LONGEST_PERIOD)

    def searched_swaps(self, config: GemmConfig) -> tuple[bool, ...]:
        """Only the MMA's left operand can come from registers."""
        return (True,)

    def takes_depth(self, depth: int, k: int) -> bool:
        return self.is_reversed or depth >= LONGEST_PERIOD

    # In a kernel

    def first_sums(self, at: GemmTile, shape: tuple[int, int]) -> ct.Tile:
        """Zeros. If it knew that, the compiler would copy the sums of few routes in every step."""
        if shape[1] >= FULL_ROWS:
            return ct.zeros(shape, ct.float32)
        return ct.full(shape, ct.where(ct.bid(0) < 0, 1.0, 0.0), ct.float32)

    def steps_with_scales(self, config: GemmConfig, tiles: Tiles) -> int | None:
        in_bulk = self._has_tiled_scales and not tiles.streams_scales
        return four_bit_scales.steps_in_bulk(self, config, tiles) if in_bulk else None

    def preload_scales(self, at: GemmTile, k: int) -> ct.Tile | None:
        STEPS = ct.static_eval(self.steps_with_scales(at.config, at.tiles))
        return None if STEPS is None else four_bit_scales.load_tile(self, at, k, STEPS)

    def scales_for_steps(self, at: GemmTile, first: int, COUNT: int, preloaded: Any) -> Any:
        if self._has_tiled_scales and at.tiles.streams_scales:
            return four_bit_scales.streamed(self, at, first, COUNT)
        return Format.scales_for_steps(self, at, first, COUNT, preloaded)

    def load_steps(self, at: GemmTile, first: int, COUNT: int) -> tuple[ct.Tile, ...]:
        if not (at.tiles.merged and COUNT == 2 and at.tiles.depth == LONGEST_PERIOD):
            return Format.load_steps(self, at, first, COUNT)
        shape = at.tiles.columns, at.tiles.depth // WORD
        words = at.load_from(at.weights, at.expert, at.n, first // COUNT, COUNT * shape[1])
        return tuple(ct.extract(words, (0, j), shape) for j in ct.static_iter(range(COUNT)))

    def load(self, at: GemmTile, k: int) -> ct.Tile:
        if self.is_reversed:
            shape = at.tiles.depth, at.tiles.columns
            return self.dequantized(at.weights, at.scales, at.expert, (k, at.n), shape)
        return at.load_from(at.weights, at.expert, at.n, k, at.tiles.depth // WORD)

    def decode(self, at: GemmTile, k: int, stored: ct.Tile, scales: Any) -> ct.Tile:
        if self.is_reversed:
            return stored.astype(at.x_dtype).transpose()
        BN, BK, RUN = at.tiles.columns, at.tiles.depth, at.config.period // 4
        PERIODS, GROUPS, WORDS = BK // at.config.period, max(1, BK // self.group), RUN // WORD
        words = ct.permute(stored.reshape((BN, PERIODS, 4, WORDS)), (0, 1, 3, 2))
        a, b, c, d = self.planes_of(at, words.reshape((BN, PERIODS, 4 * WORDS)))
        pairs = ct.cat((ct.cat((a, b), 2), ct.cat((c, d), 2)), 2).reshape((BN, BK // 2))

        def spread(own: ct.Tile) -> ct.Tile:
            PER_RUN, RUNS = max(1, RUN // self.group), max(1, self.group // RUN)
            wide = ct.broadcast_to(own[:, :, None], (BN, GROUPS, RUNS))
            by_run = ct.permute(wide.reshape((BN, PERIODS, 4, PER_RUN)), (0, 1, 3, 2))
            shape = BN, PERIODS, 4, PER_RUN, WORDS // PER_RUN, 4, 2
            wider = ct.broadcast_to(by_run.reshape((BN, PERIODS, 1, PER_RUN, 1, 4, 1)), shape)
            return wider.reshape((BN, BK))

        own = scales
        if scales is not None and scales.shape[1] > GROUPS:
            own = ct.extract(scales, (0, k % (scales.shape[1] // GROUPS)), (BN, GROUPS))
        return self.scaled_pairs(at, pairs, own, spread)

    def load_runs(self, at: VectorRows, run: ct.Tile) -> Runs:
        GROUPS = 0 if self.scales_whole_rows else max(1, self.run // self.group)
        scales = tuple(
            self.load_scales(at.scales, at.expert, at.row, run * self.run // self.group + i)
            for i in ct.static_iter(range(GROUPS))
        )
        return at.load_elements(run, self.run // WORD, WORD), scales

    def terms_of(self, runs: ct.Tile) -> tuple[ct.Tile, ...]:
        """A term has one nibble of each word."""
        shape = runs.shape[0], runs.shape[1], self.run // WORD
        words = runs.reshape((*shape, WORD))
        return tuple(
            ct.extract(words, (0, 0, 0, nibble), (*shape, 1)).reshape(shape)
            for nibble in ct.static_iter(range(WORD))
        )

    def scaled_sums(self, at: VectorRows, sums: ct.Tile) -> ct.Tile:
        if self.scales_whole_rows:
            sums *= self.row_scales(at.scales, at.expert, at.row)
        factors = self.factors(at.scales, at.expert, at.row)
        return sums if factors is None else sums * factors

    def row_scales(self, scales: tuple[ct.Array, ...], expert: int, row: ct.Tile) -> ct.Tile:
        """As float32, where each row has one."""
        stored = self.load_scales(
            scales, expert, min(row, self.height - 1), ct.zeros((1,), ct.int32)
        )
        return self.scales_of(stored).reshape(row.shape)

    def load_scales(
        self, scales: tuple[ct.Array, ...], expert: int, row: Any, group: Any
    ) -> ct.Tile:
        """As they are stored, [rows, groups]."""
        GROUPS, start = self.k // self.group, ct.astype(expert, ct.int64) * self.height
        start = (start + row) * GROUPS
        offsets, exists = start[:, None] + group[None, :], (group < GROUPS)[None, :]
        return scales[0].get_raw_memory().load_offset(offsets, mask=exists)

    def dequantized(
        self,
        weights: ct.Array,
        scales: tuple[ct.Array, ...],
        expert: int,
        index: tuple[int, int],
        shape: tuple[int, int],
    ) -> ct.Tile:
        """A tile of an expert as it is stored, in float32."""
        ROWS, WORDS = shape[0], shape[1] // WORD
        words = ct.load(weights, (expert, *index), (1, ROWS, WORDS), padding_mode=ZERO)
        codes = words.reshape((ROWS, WORDS, 1)) >> nibble_shifts()
        GROUPS = 1 if self.scales_whole_rows else max(1, shape[1] // self.group)
        row, first = indices(index[0] * ROWS, ROWS), index[1] * shape[1] // self.group
        own = self.scales_of(
            self.load_scales(scales, expert, min(row, self.height - 1), indices(first, GROUPS))
        )
        values = self.values_of(codes).reshape((ROWS, GROUPS, -1)) * own[:, :, None]
        factors = self.factors(scales, expert, row)
        return (values if factors is None else values * factors[:, None, None]).reshape(shape)


def require_groups(name: str, k: int, group: int) -> None:
    if k % group:
        raise ArgumentError(
            f"Argument `{name}` has {k} weights in a row. Pass a multiple of {group}."
        )


def in_register(bits: int, at: GemmTile | VectorRows) -> ct.Tile:
    """A constant that the compiler does not see. An instruction has room for only one."""
    zero = at.weights.shape[0] >> 30
    return ct.astype(bits + zero, ct.uint32)


def nibble_shifts() -> ct.Tile:
    return (ct.arange(WORD, dtype=ct.uint32) * 4)[None, None, :]
