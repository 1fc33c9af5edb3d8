"""Expert parallelism: each token travels once to each rank that has one of its experts.

Every rank must make the same collective calls in the same order, or all of them hang. So the ranks
first agree on what is to be done, and one autograd node holds the whole layer.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.arguments import common_device
from ...errors import ArgumentError
from .. import formats
from ..activation import Activation, checked
from ..common import checks
from ..plans import passes, routing
from ..plans.call import LAYER, Call, Operands
from ..plans.routing import Routes
from . import dispatch, torch_autograd, torch_passes


class _RankInfo(NamedTuple):
    """What a rank tells the others. It has no experts if its arguments are wrong."""

    experts: int = 0
    wants_input: int = 0
    wants_route_weights: int = 0
    wants_any: int = 0
    has_autograd_on: int = 0
    hidden: int = 0
    out_features: int = 0
    top_k: int = 0
    is_float16: int = 0
    has_float32_route_weights: int = 0


_SHARED = _RankInfo._fields[_RankInfo._fields.index("hidden") :]


class _Exchange(NamedTuple):
    """Who sends which rows to whom."""

    group: Any
    tokens: int
    order: Tensor
    """The tokens that this rank sends, by destination."""
    sent: list[int]
    received: list[int]

    def dispatch(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows[self.order], self.sent, self.received)

    def combine(self, rows: Tensor) -> Tensor:
        """No token comes twice from one rank, so adding rank by rank gives the same bits."""
        rows = self._all_to_all(rows, self.received, self.sent)
        total = rows.new_zeros((self.tokens, rows.shape[1]), dtype=torch.float32)
        for tokens, part in zip(self.order.split(self.sent), rows.split(self.sent), strict=True):
            total.index_add_(0, tokens, part.float())
        return total.to(rows.dtype)

    def _all_to_all(self, rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        result = rows.new_empty(sum(incoming), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), incoming, outgoing, group=self.group)
        return result


def layer(operands: Operands, ids: Any, activation: Activation, large: bool, group: Any) -> Tensor:
    if torch.compiler.is_compiling():  # the messages' sizes are read back, which no graph can do
        return torch.compiler.disable(_layer)(operands, ids, activation, large, group)
    return _layer(operands, ids, activation, large, group)


def _layer(operands: Operands, ids: Any, activation: Activation, large: bool, group: Any) -> Tensor:
    if not (dist.is_initialized() and dist.get_rank(group) >= 0):
        raise ArgumentError(
            "This process is no rank of `group`. Call torch.distributed.init_process_group first,"
            " and pass a group that it belongs to."
        )
    try:
        own = _checked_info(operands, ids, activation, large)
    except ArgumentError:
        tensors = (value for value in (*operands.arrays(), ids) if isinstance(value, Tensor))
        _gather(_RankInfo(), next((tensor.device for tensor in tensors), "cpu"), group)
        raise
    ranks = _gather(own, operands.input.device, group)
    _require_agreement(ranks)
    starts, ids = list(accumulate((rank.experts for rank in ranks), initial=0)), ids.long()
    exchange = _plan_exchange(ids, starts, group)
    routes = dispatch.route(exchange.dispatch(ids) - starts[dist.get_rank(group)], own.experts)
    call = Call(LAYER, operands, routes, large, activation)
    wants = _RankInfo(*map(any, zip(*ranks, strict=True)))
    if not wants.wants_any:
        with torch.no_grad():
            return exchange.combine(dispatch.perform(_on_received_rows(call, exchange)))
    # A rank that wants no gradient itself must still take part in the backward pass.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _ParallelExperts.apply(call, exchange, wants, anchor, *operands)


def _checked_info(operands: Operands, ids: Any, activation: Activation, large: bool) -> _RankInfo:
    call = Call(LAYER, operands, Routes(0, 0, 0, []), large, checked(activation))
    for name, value in (*call.named_arrays(), ("topk_ids", ids)):
        if not (isinstance(value, Tensor) or (value is None and name.endswith("bias"))):
            raise ArgumentError(f"Argument `{name}` is a {type(value).__name__}. Pass a tensor.")
    torch_passes.refuse_frozen_formats(call)
    experts = formats.checked("gate_up_weights", operands.weights)[0].shape[0]
    checks.count("len(gate_up_weights)", experts, checks.MOST_EXPERTS)
    route: Any = routing.check(ids, experts)
    routes = Routes(route.tokens, route.operation.top_k, experts, [])
    forward: Any = passes.check_forward(call._replace(routes=routes))
    common_device(forward.views + route.views)
    is_on = torch.is_grad_enabled()
    wanted = Operands(*(is_on and isinstance(x, Tensor) and x.requires_grad for x in operands))
    x, out_features = operands.input, forward.operation.out.shape[1]
    shared = x.shape[1], out_features, routes.top_k, x.dtype == torch.float16
    flags = wanted.input, wanted.route_weights, any(wanted), is_on
    return _RankInfo(experts, *flags, *shared, operands.route_weights.dtype == torch.float32)


def _gather(own: _RankInfo, device: Any, group: Any) -> list[_RankInfo]:
    mine = torch.tensor([own] * dist.get_world_size(group), dtype=torch.int64, device=device)
    dist.all_to_all_single(everyone := torch.empty_like(mine), mine, group=group)
    return [_RankInfo(*row) for row in everyone.tolist()]


def _require_agreement(ranks: list[_RankInfo]) -> None:
    if failed := [rank for rank, own in enumerate(ranks) if not own.experts]:
        raise ArgumentError(f"The arguments of ranks {failed} are wrong. Their errors say why.")
    is_training = any(own.wants_any for own in ranks)
    for name in (*_SHARED, *["has_autograd_on"] * is_training):
        if len(set(values := [getattr(own, name) for own in ranks])) > 1:
            raise ArgumentError(
                f"The ranks disagree: {name} is {values}, by rank. Make it the same on all of them."
            )


def _plan_exchange(ids: Tensor, starts: list[int], group: Any) -> _Exchange:
    goes_to = torch.stack([((ids >= a) & (ids < b)).any(1) for a, b in pairwise(starts)])
    sent = goes_to.sum(1)
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return _Exchange(group, len(ids), goes_to.nonzero()[:, 1], sent.tolist(), received.tolist())


def _on_received_rows(call: Call, exchange: _Exchange) -> Call:
    x, scales = map(exchange.dispatch, (call.operands.input, call.operands.route_weights))
    return call._replace(operands=call.operands._replace(input=x, route_weights=scales))


class _ParallelExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, exchange: _Exchange, wants: _RankInfo, anchor: Tensor, *operands: Any
    ) -> Tensor:
        call, own = _on_received_rows(call, exchange), Operands(*ctx.needs_input_grad[4:])
        ctx.wanted = own._replace(input=wants.wants_input, route_weights=wants.wants_route_weights)
        ctx.exchange = exchange
        return exchange.combine(torch_autograd.forward_and_save(ctx, call, ctx.wanted, None))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        received = ctx.exchange.dispatch(gradient)
        found = Operands(*torch_autograd.backward_from_saved(ctx, received, ctx.wanted))
        x, scales = (
            None if rows is None else ctx.exchange.combine(rows)
            for rows in (found.input, found.route_weights)
        )
        return None, None, None, None, *found._replace(input=x, route_weights=scales)
