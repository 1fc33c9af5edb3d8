"""The constants of each MoE kernel."""

from dataclasses import dataclass

from ..activation import Activation
from . import planes

SORTED = 0
"""As `routes_per_row`: the input has a row for each slot."""
CONTIGUOUS = -1
"""Likewise: it has a row for each route, and so has the output, and a block's routes follow on."""
UNPADDED = -2
"""Likewise: it has a row for each slot, but those of the padding were never written."""
ALIGNED = 8
"""16-bit elements in 16 bytes. Rows of another length cannot be copied asynchronously."""
LEAST_COUNTED_ROWS = 64
"""From this height, `kernels/routing.py` counts the padding and the inactive blocks."""
FULL_ROWS, TALL_ROWS = 128, 160
"""A tall tile covers a full block and the few routes that overflow it."""
EVERY_BLOCK, PLAIN_BLOCKS, TALL_BLOCKS = "every", "plain", "tall"
ONE_HALF, AFTER_HALVES = "one half", "after halves"
"""The shares of a layer's two GEMMs where they overlap. See `halves.py`."""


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
    """It starts while the kernel ahead of it still runs. A persistent one then takes strips."""
    serial: bool = False
    """Where each step has sums of its own, they are added just before the next one multiplies."""
    separate: bool = False
    """A persistent loop over tiles stays apart from the loop over steps, which tileiras merges."""
    active_only: bool = False
    """A persistent loop leaves out the inactive blocks, so all its tiles take the same steps."""
    unroll: int = 1
    """So many steps are loaded together. It serves where tileiras will not load a step ahead."""
    bounded: bool = False
    """A block past the used ones ends at once. Each other block waits a little longer to start."""
    shrinks: bool = False
    """A block whose routes fill at most half of it takes a tile of half the height."""
    by_quarters: bool = False
    """Where it shrinks, a tile may also have three quarters of the height."""
    streams_scales: bool = False
    """The scales of 4-bit weights are loaded with their steps, and not in bulk ahead of them.

    That frees shared memory, and lets a persistent loop fetch the next tile's weights early.
    """
    preloaded_kib: int = 16
    """Of scales in bulk, if that makes few loads. The pipeline runs empty at each of them."""
    merged: bool = False
    """Two unrolled steps of 128 4-bit weights are one load. With four, a kernel may never end."""


@dataclass(frozen=True)
class GemmConfig:
    """Every constant of one grouped GEMM but its tiles and its format of weights."""

    n: int
    k: int
    routes_per_row: int
    sorted_out: bool
    activation: Activation | None
    """If it is gated, an expert has 2 * n rows."""
    transposed: bool
    """An expert is stored with k as its first axis."""
    rows: int
    """The slots in a block."""
    share: str
    """Which blocks this launch multiplies."""
    out_in_planes: bool = False
    """Its sorted output is in plane order, for 4-bit weights."""
    piece: int = 0
    """Unless it is 0, a tile has only so much of k, and `out` a float32 row for each such piece."""
    rounds_out_from: str = ""
    """Unless it is empty, results of this dtype are stored as the format rounds its rows."""
    contiguous_out: bool = False
    """A block's routes follow on, and are stored as one tile."""

    @property
    def pieces(self) -> int:
        return count_pieces(self.k, self.piece)

    @property
    def out_columns(self) -> int:
        return planes.padded(self.n) if self.out_in_planes else self.n

    @property
    def period(self) -> int:
        """That of its rows in plane order, if it has any."""
        return planes.period(self.rows)

    @property
    def is_gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def is_interleaved(self) -> bool:
        return self.activation is not None and self.activation.interleaved

    @property
    def is_paired(self) -> bool:
        """Each gate lies beside its up in a tile. Otherwise all its gates come before its ups."""
        return self.is_interleaved and self.transposed

    @property
    def halves(self) -> int:
        return 2 if self.is_gated else 1


@dataclass(frozen=True)
class VectorConfig:
    """A block has `rows` rows of each matrix, and goes through them `depth` columns at a time."""

    n: int
    k: int
    top_k: int
    activation: Activation | None
    block_rows: int
    rows: int
    depth: int
    parts: int
    """The rows that each thread has, if the weights are narrower than 16 bits."""


@dataclass(frozen=True)
class WeightGradientConfig:
    """An expert's gradient is stored as [m, n]. A tile has `rows` of them."""

    m: int
    n: int
    rows: int
    tiles: Tiles
    is_padded: bool
    """Each expert's rows begin with a step, and end with zeros."""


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
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_lanes: int = 1
    """The experts' lanes are so many equal runs, one for each group."""


def count_pieces(k: int, piece: int) -> int:
    return -(-k // piece) if piece else 1


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
