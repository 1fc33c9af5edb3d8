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
from ...kernel import tile_kernel
from ...ops.plan import Named, Plan, Spec, tall_grid
from ..common import checks, planes
from ..common.addressing import ZERO, Int, indices, load_rows, row_group, store_rows
from ..common.chaining import follow_previous
from ..common.configs import SORTED, GemmConfig
from ..common.planes import PERIOD, RUN
from ..common.sorting import Sorting
from .base import Format, Stack
from .loading import GemmTile

WORD = 8
"""The weights in a uint32."""
_WORD_BYTES = 4
_ORDERED_ROWS = 8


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
    scales_in_words: bool
    """tileiras fetches whole words ahead of their step, and nothing smaller."""
    has_long_scales: bool
    is_reversed: bool
    global_scales: int = 0
    """How many an expert has."""

    # What each format says

    @classmethod
    def stored_as(cls, shape: tuple[int, ...], dtype: str, group: int) -> list[Spec]:
        """The arrays that `quantize` gives, for weights of that shape and dtype."""
        raise NotImplementedError

    def planes_of(self, words: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ...]:
        """Four tiles of words, each of which holds two 16-bit floats."""
        raise NotImplementedError

    def scaled_pairs(
        self, pairs: ct.Tile, scales: ct.Tile, spread: Any, dtype: ct.DType
    ) -> ct.Tile:
        """The weights of those planes. `spread` gives each its element of a tile like `scales`."""
        raise NotImplementedError

    def values_of(self, codes: ct.Tile) -> ct.Tile:
        """As float32, like `scales_of`."""
        raise NotImplementedError

    def scales_of(self, stored: ct.Tile) -> ct.Tile:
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
        if values.address % _WORD_BYTES:
            raise ArgumentError(
                f"Argument `{values.name}` is not aligned to {_WORD_BYTES} bytes. Pass a copy."
            )
        checks.fits_i32(f"The in_features dimension of `{name}`", planes.padded(k))
        common_device([values, *scales])
        spec = Spec(
            (*values.shape[:2], k), "uint32", ALIGNMENT if values.is_aligned else _WORD_BYTES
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
        count, itemsize = math.prod(scales.shape), dtypes.ITEMSIZES[scales.dtype]
        words, rest = divmod(count * itemsize, _WORD_BYTES)
        is_whole = scales.alignment == ALIGNMENT and not rest and words <= checks.I32_MAX
        return cls(
            height,
            k,
            group=k // scales.shape[2],
            scales_dtype="uint8" if itemsize == 1 else scales.dtype,  # not every GPU has FP8
            scales_in_words=is_whole and itemsize < _WORD_BYTES,
            has_long_scales=count > checks.I32_MAX,
            is_reversed=stack.is_reversed,
            global_scales=sum(math.prod(own.shape[1:]) for own in others),
        )

    def arrays(self, plan: Plan, stack: Stack, *shape: int) -> tuple[Named, tuple[Named, ...]]:
        names, (scales, *others) = self.names_for(stack.name), stack.scales
        *outer, k = shape or stack.shape
        seen = Spec(scales.shape, self.scales_dtype, scales.alignment)
        if self.scales_in_words:
            words = math.prod(scales.shape) * dtypes.ITEMSIZES[scales.dtype] // _WORD_BYTES
            seen = Spec((words,), "uint32")
        own = (*map(plan.array, names[1:], (seen, *others)),)
        return plan.array(names[0], stack.values, *outer, k // WORD), own

    @property
    def takes_planes(self) -> bool:
        return not self.is_reversed

    def prepare_rows(
        self, plan: Plan, sorting: Sorting, x: Named, routes_per_row: int
    ) -> tuple[Named, Named | None, int]:
        if self.is_reversed or routes_per_row == SORTED:
            return x, None, routes_per_row
        return rows_in_planes(plan, x), None, routes_per_row

    @property
    def traits(self) -> tuple[str, ...]:
        return "4-bit weights", f"{self.name} in groups of {self.group}"

    @property
    def suits_vectors(self) -> bool:
        return False

    @property
    def searched_depths(self) -> tuple[int, ...]:
        return (32, 64) if self.is_reversed else (PERIOD, 2 * PERIOD)

    def searched_swaps(self, config: GemmConfig) -> tuple[bool, ...]:
        """Only the MMA's left operand can come from registers."""
        return (True,)

    def takes_depth(self, depth: int, k: int) -> bool:
        return self.is_reversed or depth >= PERIOD

    # In a kernel

    def load(self, at: GemmTile, k: int) -> ct.Tile:
        BN, BK = at.tiles.columns, at.tiles.depth
        if self.is_reversed:
            own = self.dequantized(at.weights, at.scales, at.expert, (k, at.n), (BK, BN))
            return own.astype(at.x_dtype).transpose()
        PERIODS = BK // PERIOD
        words = ct.permute(at.load_elements(k, WORD).reshape((BN, PERIODS, 4, 4)), (0, 1, 3, 2))
        a, b, c, d = self.planes_of(words.reshape((BN, PERIODS, 16)), at.x_dtype)
        pairs = ct.cat((ct.cat((a, b), 2), ct.cat((c, d), 2)), 2).reshape((BN, BK // 2))
        # A run has one scale or two. They are fetched in the order of the threads that use them.
        PER_RUN = 2 if self.group < RUN else 1
        lane = indices(0, PERIODS * PER_RUN * 4)
        run = k * (BK // RUN) + lane // (4 * PER_RUN) * 4 + lane % 4
        group = (
            run * PER_RUN + lane // 4 % PER_RUN if PER_RUN > 1 else run // max(1, self.group // RUN)
        )
        group = group if self.k % BK == 0 else min(group, self.k // self.group - 1)
        row, _ = at.rows_of_expert(indices(0, BN))
        scales = self.load_scales(at.scales, at.expert, row, group, at.tiles.latency)

        def spread(own: ct.Tile) -> ct.Tile:
            shape = BN, PERIODS, 4, PER_RUN, 4 // PER_RUN, 4, 2
            wide = ct.broadcast_to(own.reshape((BN, PERIODS, 1, PER_RUN, 1, 4, 1)), shape)
            return wide.reshape((BN, BK))

        return self.scaled_pairs(pairs, scales, spread, at.x_dtype)

    def load_scales(
        self, scales: tuple[ct.Array, ...], expert: int, row: Any, group: Any, latency: Any = None
    ) -> ct.Tile:
        """As they are stored, [rows, groups]. A row past the last reads the last."""
        GROUPS, memory = self.k // self.group, scales[0].get_raw_memory()
        start = ct.astype(expert, ct.int64) if self.has_long_scales else expert
        start = (start * self.height + min(row, self.height - 1)) * GROUPS
        offset = ct.expand_dims(start, 1) + group[None, :]
        if not self.scales_in_words:
            return memory.load_offset(offset, latency=latency)
        BITS, SHIFT = (8, 2) if self.scales_dtype == "uint8" else (16, 1)
        word = memory.load_offset(offset >> SHIFT, latency=latency)
        place = group[None, :] if GROUPS % (32 // BITS) == 0 else offset
        own = word >> ((place & (32 // BITS - 1)) * BITS).astype(ct.uint32)
        if self.scales_dtype == "uint8":
            return own & 0xFF
        dtype = ct.bfloat16 if self.scales_dtype == "bfloat16" else ct.float16
        return ct.bitcast(own.astype(ct.uint16), dtype)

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
        codes = words.reshape((ROWS, WORDS, 1)) >> nibble_shifts() & 0xF
        row, word = indices(index[0] * ROWS, ROWS), indices(index[1] * WORDS, WORDS)
        group = min(word, self.k // WORD - 1) // (self.group // WORD)
        own = self.scales_of(self.load_scales(scales, expert, row, group))
        values, factors = self.values_of(codes) * own[:, :, None], self.factors(scales, expert, row)
        return (values if factors is None else values * factors[:, None, None]).reshape(shape)


def require_groups(name: str, k: int, group: int) -> None:
    if k % group:
        raise ArgumentError(
            f"Argument `{name}` has {k} weights in a row. Pass a multiple of {group}."
        )


def nibble_shifts() -> ct.Tile:
    return (ct.arange(WORD, dtype=ct.uint32) * 4)[None, None, :]


def as_halves(pairs: ct.Tile, dtype: ct.DType) -> ct.Tile:
    flat = ct.unpack_from_bytes(ct.pack_to_bytes(pairs), dtype)
    return flat.reshape((pairs.shape[0], 2 * pairs.shape[1]))


def rows_in_planes(plan: Plan, x: Named) -> Named:
    (height, k), dtype = plan.arrays[x].shape, plan.arrays[x].dtype
    out = plan.workspace(f"{x}_in_planes", dtype, height, planes.padded(k))
    grid = tall_grid(planes.padded(k) // PERIOD, height, _ORDERED_ROWS)
    plan.launch(order_in_planes, grid, x, out, k, _ORDERED_ROWS)
    return out


@tile_kernel(num_worker_warps=4)
def order_in_planes(x: ct.Array, out: ct.Array, K: Int, ROWS: Int) -> None:
    follow_previous()
    row = indices(row_group() * ROWS, ROWS)
    values = load_rows(x, row, row < x.shape[0], ct.bid(0), PERIOD, K)
    N = ct.cdiv(K, PERIOD) * PERIOD
    store_rows(out, row, row < x.shape[0], ct.bid(0), planes.in_planes(values), N)
