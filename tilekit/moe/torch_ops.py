"""The MoE calls as torch ops. Programs that torch.export saved name them, so an op keeps its
name and its arguments, and a new argument comes last and has a default.

An op makes the eager call's checks when it runs, and so raises the same errors. Its shape function
accepts anything and never branches on the token count, which would recompile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from . import execution, passes, requests, torch_passes, torch_streams
from .activation import Activation
from .configs import FULL_ROWS, scales_shape
from .requests import LAYER, Call, Operands, Routes
from .sorting import FEWEST_ROWS, TABLES

LAYOUT = 2
"""Grows when the sizes of a routing's tables change. As an argument it is in the keys of torch's
compile caches, which would otherwise keep the sizes of an earlier release."""
_OPERANDS = len(Operands._fields)
_TENSORS = _OPERANDS + len(TABLES)
_CALL = (
    "Tensor? input, Tensor? weights, Tensor? bias, Tensor? route_weights, Tensor? down_weights,"
    " Tensor? down_bias, Tensor? scales, Tensor? down_scales, Tensor slots, Tensor owners,"
    " Tensor positions, Tensor? queue, str kind, SymInt top_k,"
    " SymInt experts, SymInt? home, bool allow_large_weights, str function, bool gated,"
    " bool interleaved, float? limit, float alpha, float offset"
)
"""The schema of a Call."""
_LATER = "bool limit_after=False, float? gate_cap=None, float? up_cap=None"
"""The rest of it, which follows an op's own three arguments."""
_OWN = slice(_CALL.count(",") + 1, _CALL.count(",") + 4)


def flatten(call: Call, *between: Any) -> tuple[Any, ...]:
    routes, own = call.routes, call.activation
    sizes = routes.top_k, routes.experts, routes.home, bool(call.allow_large_weights)
    activation = own.function, own.gated, own.interleaved, own.limit, own.alpha, own.offset
    tables = (*routes.tables, None)[: len(TABLES)]
    return (
        *call.operands,
        *tables,
        call.kind,
        *sizes,
        *activation,
        *between,
        own.limit_after,
        own.gate_cap,
        own.up_cap,
    )


def _unflatten(flat: Any) -> Call:
    operands, tables = (
        Operands(*flat[:_OPERANDS]),
        [table for table in flat[_OPERANDS:_TENSORS] if table is not None],
    )
    kind, top_k, experts, home, large, *settings = flat[_TENSORS : _OWN.start] + flat[_OWN.stop :]
    activation = Activation(
        **{f.name: v for f, v in zip(fields(Activation), settings, strict=False)}
    )
    routes = Routes(tables[2].shape[0] // max(top_k, 1), top_k, experts, tables, home)
    return Call(kind, operands, routes, large, activation)


def _op(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    return torch.library.custom_op(f"tilekit::{name}", mutates_args=(), schema=schema)


@contextmanager
def _joined(handle: int | None, tensor: Tensor) -> Iterator[None]:
    """A graph's other work and its memory are on the current stream, so the two are ordered."""
    if (own := torch_streams.on_device_of(tensor, handle)) is None:
        yield
        return
    current = torch.cuda.current_stream(own.device)
    own.wait_stream(current)
    yield
    current.wait_stream(own)


def _extent(tensor: Tensor | None, axis: int) -> int:
    return 1 if tensor is None or tensor.dim() <= axis else tensor.shape[axis]


@_op(
    "moe_route",
    "(Tensor ids, SymInt experts, SymInt? stream, int layout=1)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _route(ids: Tensor, experts: int, stream: int | None, *_: int) -> tuple[Tensor, ...]:
    request, tables = requests.route(ids, experts), _tables(ids, experts)
    routes = Routes(request.tokens, request.operation.top_k, experts, list(tables))
    with _joined(stream, ids):
        execution.run(request._replace(routes=routes), stream, joined=True)
    return tables


@_route.register_fake
def _tables(ids: Tensor, experts: int, *_: Any) -> tuple[Tensor, ...]:
    """Long enough for blocks of any height, and short enough for the routing to fill."""
    routes, buckets = ids.numel(), torch.sym_max(experts, 0) + 1
    blocks = torch.sym_min(2 * routes, routes // FEWEST_ROWS + buckets + 2)
    sizes = (
        torch.sym_min(FEWEST_ROWS * routes, routes + buckets * FULL_ROWS),
        blocks,
        routes,
        blocks,
    )
    return tuple(ids.new_empty(size, dtype=torch.int32) for size in sizes)


@_op("moe_quantize", "(Tensor weights, str per, SymInt? stream) -> (Tensor, Tensor)")
def _quantize(weights: Tensor, per: str, stream: int | None) -> tuple[Tensor, Tensor]:
    with _joined(stream, weights):
        arrays = execution.run(requests.quantizing(weights, per), stream, joined=True)
    return arrays["values"], arrays["scales"]


@_quantize.register_fake
def _quantize_shapes(weights: Tensor, per: str, stream: int | None) -> tuple[Tensor, Tensor]:
    shape = tuple(_extent(weights, axis) for axis in range(3))
    values = weights.new_empty(shape, dtype=torch.float8_e4m3fn)
    return values, weights.new_empty(scales_shape(shape, per), dtype=torch.float32)


@_op(
    "moe_gate",
    "(Tensor logits, SymInt top_k, str scoring, bool renormalize, SymInt? stream)"
    " -> (Tensor, Tensor)",
)
def _gate(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, stream: int | None
) -> tuple[Tensor, Tensor]:
    with _joined(stream, logits):
        return passes.gate(logits, top_k, scoring, renormalize, stream, joined=True)


@_gate.register_fake
def _gate_shapes(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    shape = _extent(logits, 0), torch.sym_max(top_k, 1)
    return tuple(logits.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32))


_gate_backward = _op(
    "moe_gate_backward",
    "(Tensor logits, Tensor ids, Tensor weights, Tensor upstream, str scoring, bool renormalize)"
    " -> Tensor",
)(passes.gate_backward)
_gate_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _save_gate(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.options = inputs[2:4]


def _differentiate_gate(ctx: Any, _: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    torch_passes.refuse_second_order()
    return _gate_backward(*ctx.saved_tensors, upstream, *ctx.options), None, None, None, None


_gate.register_autograd(_differentiate_gate, setup_context=_save_gate)


@_op(
    "moe_forward",
    f"({_CALL}, Tensor? out, bool training, SymInt? stream, {_LATER}) -> (Tensor, Tensor)",
)
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    """The result and the preactivations, which are of rank 1 if there are none.

    `out` is only checked.
    """
    call, (out, for_training, stream) = _unflatten(args), args[_OWN]
    if out is not None:
        requests.forward(call, out)
    with _joined(stream, call.operands.input):
        arrays = passes.forward(call, None, stream, for_training, joined=True)
    return arrays["out"], arrays.get("preactivations", arrays["out"].new_empty(0))


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    given, routes = (
        Operands(*args[:_OPERANDS]),
        args[_OPERANDS + TABLES.index("positions")].shape[0],
    )
    is_layer, (out, for_training, _) = args[_TENSORS] == LAYER, args[_OWN]
    kept = routes, _extent(given.weights, 1)
    shape = (_extent(given.input, 0), _extent(given.down_weights, 1)) if is_layer else kept
    result = given.input.new_empty(shape if out is None else out.shape)
    return result, given.input.new_empty(kept if is_layer and for_training else 0)


@_op(
    "moe_backward",
    f"({_CALL}, Tensor gradient, Tensor preactivations, bool[] wanted, {_LATER}) -> Tensor[]",
)
def _backward(*args: Any) -> list[Tensor]:
    """The wanted gradients alone."""
    gradient, preactivations, wanted = args[_OWN]
    kept = preactivations if preactivations.dim() == 2 else None
    gradients = torch_passes.backward(_unflatten(args), gradient, kept, wanted)
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _backward_shapes(*args: Any) -> list[Tensor]:
    given, (gradient, _, wanted) = Operands(*args[:_OPERANDS]), args[_OWN]
    kind, top_k = args[_TENSORS : _TENSORS + 2]
    rows = _extent(gradient, 0) // (top_k if kind == requests.TOKEN_ROWS else 1)

    def like(operand: Tensor | None) -> Tensor:
        if operand is None:  # an input that was not saved
            return gradient.new_empty(rows, _extent(given.weights, 2))
        if operand.dim() == 3 and not operand.is_contiguous():
            return operand.new_empty(operand.mT.shape).mT
        return operand.new_empty(operand.shape)

    return [like(operand) for operand, is_wanted in zip(given, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    operands, preactivations = Operands(*inputs[:_OPERANDS]), output[1]
    ctx.wanted = [operand is not None and operand.requires_grad for operand in operands]
    saved = torch_passes.to_save(inputs[_TENSORS], operands, ctx.wanted, preactivations.dim() == 2)
    ctx.save_for_backward(*saved, *inputs[_OPERANDS:_TENSORS], preactivations)
    ctx.options, ctx.later = inputs[_TENSORS : _OWN.start], inputs[_OWN.stop :]
    ctx.mark_non_differentiable(preactivations)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    torch_passes.refuse_second_order()
    arity = len(ctx.needs_input_grad)
    if gradient is None:
        return (None,) * arity
    *tensors, preactivations = ctx.saved_tensors
    found = iter(
        _backward(*tensors, *ctx.options, gradient, preactivations, ctx.wanted, *ctx.later)
    )
    gradients = [next(found) if is_wanted else None for is_wanted in ctx.wanted]
    return *gradients, *[None] * (arity - _OPERANDS)


_forward.register_autograd(_differentiate, setup_context=_save)
