"""The MoE calls as torch ops. Imported only while torch.compile traces one of them."""

from typing import Any

import torch
from torch import Tensor

from .layer import plan_layer
from .matmul import MoeInputMode, plan_matmul
from .routing import MoeRouting, check_ids, sort_routes, table_sizes
from .work import Work


def fields(routing: MoeRouting) -> tuple[Any, ...]:
    return [routing._slots, routing._owners, routing._positions], routing.top_k, routing.num_experts


def _routing(tables: list[Tensor], top_k: int, experts: int) -> MoeRouting:
    routing = object.__new__(MoeRouting)
    routing._adopt(tables, (len(tables[2]) // top_k, top_k), experts)
    return routing


@torch.library.custom_op("tilekit::moe_route", mutates_args=())
def route(ids: Tensor, experts: int) -> list[Tensor]:
    return sort_routes(Work([check_ids(ids, experts)], None, False), ids, ids.shape, experts)


@route.register_fake
def _route_shapes(ids: Tensor, experts: int) -> list[Tensor]:
    return [ids.new_empty(size, dtype=torch.int32) for size in table_sizes(ids.numel(), experts)]


@torch.library.custom_op("tilekit::moe_matmul", mutates_args=())
def matmul(
    input: Tensor,
    weights: Tensor,
    route_weights: Tensor | None,
    tables: list[Tensor],
    top_k: int,
    experts: int,
    by_token: bool,
    allow_large: bool,
) -> Tensor:
    mode = MoeInputMode.TOKEN_ROWS if by_token else MoeInputMode.ROUTED_ROWS
    routing = _routing(tables, top_k, experts)
    return plan_matmul(
        input, weights, routing, mode, route_weights, None, None, allow_large, False
    )[1]


@matmul.register_fake
def _matmul_shape(
    input: Tensor, weights: Tensor, _: Any, tables: list[Tensor], *rest: Any
) -> Tensor:
    return input.new_empty(tables[2].shape[0], weights.shape[1])


@torch.library.custom_op("tilekit::moe_layer", mutates_args=())
def layer(
    input: Tensor,
    gate_up: Tensor,
    down: Tensor,
    route_weights: Tensor,
    tables: list[Tensor],
    top_k: int,
    experts: int,
    allow_large: bool,
) -> Tensor:
    routing = _routing(tables, top_k, experts)
    return plan_layer(input, gate_up, down, routing, route_weights, None, None, allow_large, False)[
        1
    ]


@layer.register_fake
def _layer_shape(input: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
    return input.new_empty(input.shape[0], down.shape[1])
