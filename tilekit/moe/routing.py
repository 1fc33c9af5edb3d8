"""MoeRouting: routes sorted by expert, built once and used by any number of matmuls."""

from typing import Any

from ..errors import ArgumentError
from .integrations import dispatch
from .plans.routing import Routes


class MoeRouting:
    """Sorts `[tokens, top_k]` expert ids where they live, without reading them back.

    An id outside `0..num_experts` is an inactive route, which gives a row of zeros.
    """

    def __init__(self, topk_ids: Any, num_experts: int, *, stream: Any = None) -> None:
        routes = dispatch.route(topk_ids, num_experts, stream)
        self.tokens, self.top_k, self.num_experts, self._tables, self._home = routes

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
