"""The MoE calls as torch ops. Imported only while torch.compile traces one of them."""

from typing import Any

import torch
from torch import Tensor

from . import execution, requests
from .plan import TABLES, Sorting
from .requests import Routes


def _routes(top_k: int, experts: int, tables: list[Tensor]) -> Routes:
    return Routes(len(tables[2]) // top_k, top_k, experts, tables)


@torch.library.custom_op("tilekit::moe_route", mutates_args=())
def route(ids: Tensor, experts: int) -> list[Tensor]:
    arrays = execution.run(requests.route(ids, experts), None)
    return [arrays[name] for name in TABLES]


@route.register_fake
def _route_shapes(ids: Tensor, experts: int) -> list[Tensor]:
    sizes = Sorting.of(ids.numel(), experts).table_sizes
    return [ids.new_empty(size, dtype=torch.int32) for size in sizes]


@torch.library.custom_op("tilekit::moe_matmul", mutates_args=())
def matmul(
    input: Tensor,
    weights: Tensor,
    route_weights: Tensor | None,
    top_k: int,
    experts: int,
    tables: list[Tensor],
    by_token: bool,
    allow_large: bool,
) -> Tensor:
    routes = _routes(top_k, experts, tables)
    request = requests.matmul(input, weights, routes, by_token, route_weights, None, allow_large)
    return execution.run(request, None)["out"]


@matmul.register_fake
def _matmul_shape(input: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    positions = rest[3][2]
    return input.new_empty(positions.shape[0], weights.shape[1])


@torch.library.custom_op("tilekit::moe_layer", mutates_args=())
def layer(
    input: Tensor,
    gate_up: Tensor,
    down: Tensor,
    route_weights: Tensor,
    top_k: int,
    experts: int,
    tables: list[Tensor],
    allow_large: bool,
) -> Tensor:
    routes = _routes(top_k, experts, tables)
    request = requests.layer(input, gate_up, down, routes, route_weights, None, allow_large)
    return execution.run(request, None)["out"]


@layer.register_fake
def _layer_shape(input: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
    return input.new_empty(input.shape[0], down.shape[1])
