"""MoeRouting: routes sorted by expert, built once and used by any number of matmuls."""

import operator
from typing import Any

from .. import arrays
from ..arrays import NOWHERE, View
from ..arrays.torch_tensors import is_traced
from ..errors import ArgumentError
from . import checks, tiles
from . import routing_kernels as kernels
from .work import Work

MOST_EXPERTS = 1023
"""Inactive routes take the last of 1024 buckets."""


class MoeRouting:
    """Sorts `[tokens, top_k]` expert ids where they live, without reading them back.

    An id outside `0..num_experts` is an inactive route, which gives a row of zeros.
    """

    def __init__(self, topk_ids: Any, num_experts: int, *, stream: Any = None) -> None:
        if is_traced(topk_ids):
            from . import traced

            self._adopt(traced.route(topk_ids, num_experts), topk_ids.shape, num_experts)
            return
        view, experts = check_ids(topk_ids, num_experts), operator.index(num_experts)
        work = Work([view], stream, warming=view.device == NOWHERE)
        self._adopt(sort_routes(work, topk_ids, view.shape, experts), view.shape, experts)

    def _adopt(self, tables: list[Any], shape: tuple[int, ...], experts: int) -> None:
        self._slots, self._owners, self._positions = tables
        self.tokens, self.top_k, self.num_experts = shape[0], shape[1], experts

    @property
    def _rows(self) -> int:
        """The slots in a block."""
        return self._slots.shape[0] // (self._owners.shape[0] - 1)

    def _view(self) -> View:
        return arrays.require("routing", self._owners)

    def __repr__(self) -> str:
        sizes = f"tokens={self.tokens}, top_k={self.top_k}, num_experts={self.num_experts}"
        return f"MoeRouting({sizes})"


def require(routing: Any) -> MoeRouting:
    if not isinstance(routing, MoeRouting):
        raise ArgumentError(
            f"Argument `routing` is a {type(routing).__name__}. Pass MoeRouting(topk_ids, experts)."
        )
    return routing


def table_sizes(routes: int, experts: int) -> tuple[int, int, int]:
    """The lengths of the slot, owner and position tables."""
    rows = tiles.block_rows(routes, experts)
    # Each bucket in use may waste all but one slot of a block.
    blocks = (routes + min(routes, experts + 1) * (rows - 1)) // rows
    return blocks * rows, blocks + 1, routes


def check_ids(topk_ids: Any, num_experts: Any) -> View:
    is_integer = hasattr(num_experts, "__index__") and not isinstance(num_experts, bool)
    if not (is_integer and 1 <= num_experts <= MOST_EXPERTS):
        raise ArgumentError(
            f"Argument `num_experts` is {num_experts!r}. Pass an int from 1 to {MOST_EXPERTS}."
        )
    view = checks.array("topk_ids", topk_ids, ("int32", "uint32", "int64"), ("tokens", "top_k"))
    tokens, top_k = view.shape
    if not top_k:
        raise ArgumentError(f"Argument `topk_ids` has shape {view.shape}. top_k must be 1 or more.")
    routes, experts = tokens * top_k, int(num_experts)
    checks.fits_i32("The route count (tokens * top_k) of `topk_ids`", routes)
    checks.fits_i32("The padded route count of `topk_ids`", table_sizes(routes, experts)[0])
    return view


def sort_routes(work: Work, ids: Any, shape: tuple[int, ...], experts: int) -> list[Any]:
    routes = shape[0] * shape[1]
    rows = tiles.block_rows(routes, experts)
    tables = [work.empty((size,), "int32") for size in table_sizes(routes, experts)]
    chunks = -(-routes // kernels.CHUNK)
    if chunks == 1:
        size = kernels.SMALL_CHUNK if routes <= kernels.SMALL_CHUNK else kernels.CHUNK
        work.launch(kernels.route_one_chunk, (1,), ids, *tables, routes, experts, rows, size)
    elif chunks:
        buckets = max(16, 1 << experts.bit_length())
        counts = work.empty((chunks + 1, buckets), "int32")
        args = ids, *tables, counts, routes, experts, buckets
        work.launch(kernels.count_routes, (chunks,), *args)
        work.launch(kernels.scan_counts, (buckets // kernels.SCAN_COLUMNS,), counts)
        work.launch(kernels.place_routes, (chunks,), *args, rows)
    return tables
