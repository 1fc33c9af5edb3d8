"""MoeRouting: routes sorted by expert, built once and used by any number of matmuls."""

from typing import Any

from .. import driver
from ..arrays import ArraySpec, parse_stream
from ..arrays.torch_state import needs_op
from ..errors import ArgumentError
from . import passes, requests
from .requests import Routes
from .sorting import TABLES


class MoeRouting:
    """Sorts `[tokens, top_k]` expert ids where they live, without reading them back.

    An id outside `0..num_experts` is an inactive route, which gives a row of zeros.
    """

    def __init__(self, topk_ids: Any, num_experts: int, *, stream: Any = None) -> None:
        self._home = None
        if needs_op(topk_ids):
            from . import torch_tracing

            tables = torch_tracing.route(topk_ids, num_experts, stream)
            tokens, top_k = (*topk_ids.shape, 1, 1)[:2]  # the op refuses any other rank
        elif isinstance(topk_ids, ArraySpec):
            num_experts = requests.route(topk_ids, num_experts).operation.experts
            tokens, top_k = topk_ids.shape
            tables = [topk_ids] * len(TABLES)  # warm-up needs only their device
        else:
            operation, tokens, results, library, handle = passes.route(
                topk_ids, num_experts, stream
            )
            top_k, num_experts = operation.top_k, operation.experts
            tables = [results[name] for name in TABLES if name in results]
            is_captured = handle is not None and driver.is_capturing(handle)
            if not (is_captured and library.manages_capture(parse_stream(stream))):
                self._home = handle
        self.tokens, self.top_k, self.num_experts = tokens, top_k, num_experts
        self._tables = tables

    def __repr__(self) -> str:
        sizes = f"tokens={self.tokens}, top_k={self.top_k}, num_experts={self.num_experts}"
        return f"MoeRouting({sizes})"


def routes_of(routing: Any) -> Routes:
    if not isinstance(routing, MoeRouting):
        raise ArgumentError(
            f"Argument `routing` is a {type(routing).__name__}. Pass MoeRouting(topk_ids, experts)."
        )
    return Routes(
        routing.tokens, routing.top_k, routing.num_experts, routing._tables, routing._home
    )
