"""Format, which says all that differs between formats of weights, and Stack, one argument."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import cuda.tile as ct

from ...arrays import View
from ...arrays.torch_state import needs_op
from ...ops.plan import Named, Plan, Spec
from ..activation import Activation
from ..common.configs import TALL_BLOCKS, GemmConfig, Tiles
from ..common.sorting import Sorting
from .loading import GemmTile, Part, Runs, Sums, VectorRows

FORMATS: dict[str, type["Format"]] = {}


@dataclass(frozen=True)
class Stack:
    """An argument of weights that has been checked. Operations hold it, so it is stored."""

    name: str
    format_name: str
    values: Spec
    """Its shape counts weights, as [experts, n, k], and its dtype is that of the array."""
    transposed: bool = False
    """Each expert is stored as [k, n]."""
    scales: tuple[Spec, ...] = ()
    is_reversed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def format(self) -> "Format":
        return FORMATS[self.format_name].of(self)

    def reversed(self) -> "Stack":
        """The same memory, as the weights that take a gradient back."""
        experts, n, k = self.shape
        values = replace(self.values, shape=(experts, k, n))
        return replace(
            self, values=values, transposed=not self.transposed, is_reversed=not self.is_reversed
        )


@dataclass(frozen=True)
class Format:
    """The class checks an argument. An instance plans for one Stack, and is a constant of the
    kernels, whose loaders are its methods. The defaults are those of plain 16-bit weights."""

    name: ClassVar[str]
    """Manifests and exported programs hold it."""
    public_class: ClassVar[Any] = None
    """A frozen dataclass of arrays."""
    parts: ClassVar[tuple[str, ...]] = ("values",)
    """Its fields: the values, and then at most two arrays of scales."""
    own_dtypes: ClassVar[tuple[str, ...]] = ()
    """Values of one of these, passed bare, were meant for this format."""
    is_trainable: ClassVar[bool] = False
    bits: ClassVar[int] = 16
    plain_scale_byte: ClassVar[int] = 0
    """Each byte of scales that kernels see as integers holds this, while tiles are tuned."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    # At the public call

    @classmethod
    def arrays_of(cls, weights: Any) -> tuple[Any, ...]:
        return tuple([getattr(weights, part) for part in cls.parts])

    @classmethod
    def from_arrays(cls, arrays: Sequence[Any]) -> Any:
        """The public object, without its checks, which every call makes anyway."""
        if needs_op(arrays[0]):
            return cls.public_class(*arrays[: len(cls.parts)])
        vars(weights := object.__new__(cls.public_class)).update(
            zip(cls.parts, arrays, strict=False)
        )
        return weights

    @classmethod
    def check(cls, name: str, weights: Any, dtypes: tuple[str, ...]) -> tuple[Stack, list[View]]:
        """`dtypes` are those that the rows may have. The views are named by `names_for`."""
        raise NotImplementedError

    @classmethod
    def names_for(cls, name: str) -> list[str]:
        return [name, *(f"{name}.{part}" for part in cls.parts[1:])]

    @classmethod
    def in_features(cls, values: Any) -> int:
        """From a tensor of values, whose sizes may be symbolic."""
        return values.shape[-1]

    # In a plan

    @classmethod
    def of(cls, stack: Stack) -> Self:
        return cls()

    def arrays(self, plan: Plan, stack: Stack, *shape: int) -> tuple[Named, tuple[Named, ...]]:
        """The values and the scales. A kernel would like to see the weights in that `shape`."""
        values, *scales = self.names_for(stack.name)
        return plan.array(values, stack.values, *shape), (*map(plan.array, scales, stack.scales),)

    def prepare_rows(
        self, plan: Plan, sorting: Sorting, x: Named, routes_per_row: int, half: int | None
    ) -> tuple[Named, Named | None, int]:
        """The rows that the GEMM takes, their scales, and their `routes_per_row`.

        Sorted rows may come one `half` at a time, and both halves then give the same arrays.
        """
        return x, None, routes_per_row

    @property
    def rounded_columns(self) -> int:
        """Where `prepare_rows` rounds the rows, so many of their columns share a scale."""
        return 0

    def rounded_rows(self, plan: Plan, name: str, height: int, k: int) -> tuple[Named, Named]:
        """Workspaces for such rows and for their scales, which `store_rounded` may fill."""
        raise NotImplementedError

    def prepare_scales(
        self, plan: Plan, sorting: Sorting, tiles: Tiles, scales: tuple[Named, ...], *shape: int
    ) -> tuple[tuple[Named | None, ...], Named | None]:
        """Those that the GEMM picks from, and those that it loads in tiles, as it does weights of
        that `shape`. Only the second kind's alignment is known to the compiler."""
        return scales, None

    def copies_scales(self, rows: int) -> bool:
        """Whether `prepare_scales` launches a kernel for blocks of that height, with any tiles."""
        return False

    def check_activation(self, name: str, activation: Activation) -> None:
        """Of a layer's first projection."""

    @property
    def least_widened_rows(self) -> int | None:
        """With more rows for each expert, the GEMM takes a 16-bit copy from `widen`."""
        return None

    def widen(self, plan: Plan, stack: Stack, out: Named, experts: range) -> None:
        raise NotImplementedError

    @property
    def takes_planes(self) -> bool:
        """Whether the GEMM's rows are in plane order. `prepare_rows` leaves sorted ones alone."""
        return False

    @property
    def traits(self) -> tuple[str, ...]:
        """Its part of a GEMM's Problem. They are stored, and tables of tiles name them."""
        return ()

    @property
    def most_scattered_rows(self) -> int:
        """A layer's second GEMM scatters blocks up to this height, and stores taller ones whole."""
        return 64

    @property
    def accumulators(self) -> int:
        return 1

    @property
    def searched_depths(self) -> tuple[int, ...]:
        return 64, 128

    def searched_swaps(self, config: GemmConfig) -> tuple[bool, ...]:
        return (False, True) if config.rows <= 64 else (config.share == TALL_BLOCKS,)

    def takes_depth(self, depth: int, k: int) -> bool:
        return True

    # In the GEMM

    def first_sums(self, at: GemmTile, shape: tuple[int, int]) -> Sums:
        return ct.zeros(shape, ct.float32)

    def steps_with_scales(self, config: GemmConfig, tiles: Tiles) -> int | None:
        """How many steps `preload_scales` serves, if not all."""
        return None

    def preload_scales(self, at: GemmTile, k: int) -> ct.Tile | None:
        """For the steps from `k` on."""
        return None

    def load(self, at: GemmTile, k: int) -> ct.Tile:
        return at.load_elements(k)

    def load_steps(self, at: GemmTile, first: int, COUNT: int) -> tuple[ct.Tile, ...]:
        return tuple(self.load(at, first + j) for j in ct.static_iter(range(COUNT)))

    def scales_for_steps(self, at: GemmTile, first: int, COUNT: int, preloaded: Any) -> Any:
        """For each of those steps, what `decode` picks its scales from."""
        return tuple(preloaded for _ in ct.static_iter(range(COUNT)))

    def decode(self, at: GemmTile, k: int, stored: ct.Tile, scales: Any) -> ct.Tile:
        """The weights of step `k`, as `multiply` takes them."""
        return stored

    def multiply(
        self, at: GemmTile, k: int, part: Part, rows: ct.Tile, w: ct.Tile, acc: Sums
    ) -> Sums:
        return at.mma(rows, w, acc)

    def scaled(self, at: GemmTile, row: Any, exists: Any, acc: Sums) -> ct.Tile:
        """The finished sums, with any scales that do not vary along k."""
        return acc

    def store_rounded(self, out: ct.Array, scales: ct.Array, m: int, n: int, rows: ct.Tile) -> None:
        """`rows` has `rounded_columns`, and is tile (`m`, `n`) of `out`."""
        raise NotImplementedError

    # In the matrix-vector kernels

    @property
    def run(self) -> int:
        """The weights in 16 bytes."""
        return 128 // self.bits

    def load_runs(self, at: VectorRows, run: ct.Tile) -> Runs:
        """Only formats of under 16 bits are read in runs."""
        raise NotImplementedError

    def terms_of(self, runs: ct.Tile) -> tuple[ct.Tile, ...]:
        """Cuts [lanes, runs, columns] into tiles of equal shape, which a kernel takes in turn."""
        raise NotImplementedError

    def values_in(self, at: VectorRows, stored: ct.Tile) -> tuple[ct.Tile, ...]:
        """The `terms_of` the weights, as float32 and not yet scaled."""
        raise NotImplementedError

    def scales_of(self, stored: ct.Tile) -> ct.Tile:
        return stored.astype(ct.float32)

    def scaled_sums(self, at: VectorRows, sums: ct.Tile) -> ct.Tile:
        return sums
