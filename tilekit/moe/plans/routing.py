"""Sorting routes by expert: the checks and the launches."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ... import arrays, driver
from ...arrays import ArraySpec, View, parse_stream
from ...core import modes
from ...errors import ArgumentError
from ...ops.plan import Named
from ...ops.running import Request, Runner
from ..common import checks
from ..common.configs import power_of_two
from ..common.sorting import BLOCK_TABLES, TABLES, Sorting, count_buckets
from ..kernels import routing
from .routed import RoutedOperation, RoutedPlan

_SMALLEST_CHUNK = 8
_MOST_UNSCANNED_COUNTS, _MOST_UNSCANNED_CHUNKS = 8192, 64


class Routes(NamedTuple):
    """What a MoeRouting holds."""

    tokens: int
    top_k: int
    experts: int
    tables: list[Any]
    """Those that a torch op made are longer than they need to be, which no kernel minds."""
    home: int | None = None
    """The stream that the tables were allocated on, if they must be kept alive off it."""


def views_of(tables: Any) -> dict[str, View]:
    """tilekit made the tables together, so what holds for `owners`, never empty, holds for all."""
    if not tables:
        return {}
    model = replace(arrays.require("routing", tables[TABLES.index("owners")]), is_own=True)
    views = {}
    for name, table in zip(TABLES, tables, strict=False):
        address = model.address if model.is_fake else model.library.address_of(table)
        shape = tuple(table.shape)
        views[name] = replace(model, array=table, owner=(table,), address=address, shape=shape)
    return views


def check(topk_ids: Any, num_experts: Any, tables: Any = ()) -> Request:
    """A torch op brings the `tables` to fill."""
    experts = checks.count("num_experts", num_experts, checks.MOST_EXPERTS)
    view = checks.array("topk_ids", topk_ids, ("int32", "uint32", "int64"), ("tokens", "top_k"))
    tokens, top_k = view.shape
    if not top_k:
        raise ArgumentError(f"Argument `topk_ids` has shape {view.shape}. top_k must be 1 or more.")
    checks.fits_i32("The route count (tokens * top_k) of `topk_ids`", tokens * top_k)
    checks.fits_i32(
        "The padded route count of `topk_ids`", Sorting.of(tokens * top_k, experts).slots
    )
    return Request(Route(top_k, experts, view.dtype), tokens, [view], views_of(tables))


run = Runner(check)


def route(topk_ids: Any, num_experts: Any, stream: Any = None) -> Routes:
    # A warm-up call needs only the tables' device.
    if isinstance(topk_ids, ArraySpec) and not modes.current.get().dry:
        operation: Any = check(topk_ids, num_experts).operation
        return Routes(len(topk_ids), operation.top_k, operation.experts, [topk_ids] * len(TABLES))
    operation, tokens, tables, library, home = run(topk_ids, num_experts, stream=stream)
    if home and driver.is_capturing(home) and library.manages_capture(parse_stream(stream)):
        home = None
    return Routes(tokens, operation.top_k, operation.experts, [*tables.values()], home)


@dataclass(frozen=True)
class Route(RoutedOperation):
    name = "moe.route"
    ids_dtype: str

    def fill(self, plan: RoutedPlan, tokens: int) -> None:
        (routes, rows, _, has_queue), experts = plan.sorting, self.experts
        ids = plan.array("topk_ids", self.ids_dtype, tokens, self.top_k)
        arrays, chunks = (ids, *BLOCK_TABLES, Named("positions")), -(-routes // routing.CHUNK)
        # A torch op always has a queue, and must fill it. Other calls then bring an empty one.
        queue = Named("queue") if has_queue else plan.workspace("queue", "int32", 0)
        if chunks <= 1:
            size = max(_SMALLEST_CHUNK, power_of_two(routes))
            plan.launch(routing.route_one_chunk, (1,), *arrays, queue, routes, experts, rows, size)
            return
        buckets = count_buckets(experts)
        unscanned = min(_MOST_UNSCANNED_CHUNKS, _MOST_UNSCANNED_COUNTS // buckets)
        is_scanned = chunks > unscanned
        counts = plan.workspace("counts", "int32", chunks + is_scanned, buckets)
        args = *arrays, counts, routes, experts, buckets
        plan.launch(routing.count_routes, (chunks,), *args, queue)
        if is_scanned:
            plan.launch(routing.scan_counts, (buckets // routing.SCAN_COLUMNS,), counts)
        first_slots = plan.workspace("first_slots", "int32", chunks, buckets)
        more = first_slots, queue if has_queue else None, rows
        plan.launch(routing.place_routes, (chunks,), *args, *more, 0 if is_scanned else unscanned)
