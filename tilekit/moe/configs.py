"""The constants of each MoE kernel."""

import math
from dataclasses import dataclass

from .activation import Activation

SORTED = 0
"""As `routes_per_row`: the input has a row for each slot."""
FP8 = "float8_e4m3fn"
GROUP = 128
"""The elements of a row that share one FP8 scale, and the side of a block of weights that does."""
GRANULARITIES = ("block", "channel", "expert")
FULL_ROWS, TALL_ROWS = 128, 160
"""A tall tile covers a full block and the few routes that overflow it."""
EVERY_BLOCK, PLAIN_BLOCKS, TALL_BLOCKS = "every", "plain", "tall"


@dataclass(frozen=True)
class Tiles:
    """Tuned ones are stored, so a new field needs a default."""

    columns: int
    depth: int
    occupancy: int
    warps: int | None = None
    swap: bool = False
    persistent: bool = False
    latency: int | None = None
    group: int = 1
    chained: bool = False
    """It starts while the kernel ahead of it still runs. That slows a persistent one down."""
    serial: bool = False
    """An FP8 step's products are added up before the next step's are begun."""


@dataclass(frozen=True)
class Scaling:
    """Where the scale of an FP8 weight is. So many rows, and so many columns, share one."""

    per_expert: int
    row_stride: int = 0
    column_stride: int = 0
    rows: int = 1
    columns: int = 1
    row_split: int = 0
    """If it is not 0, the blocks begin anew at this row."""
    column_split: int = 0

    @classmethod
    def of(cls, shape: tuple[int, ...], n: int) -> "Scaling":
        if len(shape) > 2:
            split = n // 2 if len(shape) == 4 else 0
            return cls(math.prod(shape[1:]), shape[-1], 1, GROUP, GROUP, split)
        return cls(shape[1], 1) if len(shape) == 2 else cls(1)

    def transposed(self) -> "Scaling":
        pairs = self.column_stride, self.row_stride, self.columns, self.rows
        return Scaling(self.per_expert, *pairs, self.column_split, self.row_split)


@dataclass(frozen=True)
class GemmConfig:
    """Every constant of one grouped GEMM but its tiles."""

    n: int
    k: int
    routes_per_row: int
    sorted_out: bool
    activation: Activation | None
    """If it is gated, an expert has 2 * n rows."""
    transposed: bool
    """An expert is stored with k as its first axis."""
    scaling: Scaling | None
    rows: int
    """The slots in a block."""
    share: str
    """Which blocks this launch multiplies."""


@dataclass(frozen=True)
class VectorConfig:
    """A block has `rows` rows of each matrix, and goes through them `depth` columns at a time."""

    n: int
    k: int
    top_k: int
    activation: Activation | None
    scaling: Scaling | None
    block_rows: int
    rows: int
    depth: int


@dataclass(frozen=True)
class WeightGradientConfig:
    """An expert's gradient is stored as [m, n]. A tile has `rows` of them."""

    m: int
    n: int
    rows: int
    tiles: Tiles


@dataclass(frozen=True)
class RouteGradientConfig:
    """A block goes through `slots` rows of length `n`, `width` columns at a time."""

    n: int
    out_features: int
    routes_per_row: int
    activation: Activation | None
    slots: int
    width: int
    weighs: bool
    """The rows for the weights' gradient get their route weights here."""


@dataclass(frozen=True)
class GatingConfig:
    """A block has `tokens` rows. Lanes are the experts and the choices, up to a power of two."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    tokens: int
    expert_lanes: int
    choice_lanes: int


def scales_shape(stack: tuple[int, ...], per: str) -> tuple[int, ...]:
    experts, n, k = stack
    if per == "block":
        return experts, -(-n // GROUP), -(-k // GROUP)
    return (experts, n) if per == "channel" else (experts,)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
