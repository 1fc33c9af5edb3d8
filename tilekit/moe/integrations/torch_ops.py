"""The MoE calls as torch ops. Programs that torch.export saved name them, so an op keeps its
name and its arguments, and a new argument comes last and has a default.

An op makes the eager call's checks when it runs, and so raises the same errors. Its shape function
accepts anything and never branches on the token count, which would recompile.
"""

from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...ops import torch_op
from ...ops.torch_op import extent
from ..activation import Activation
from ..common.checks import MOST_EXPERTS
from ..common.configs import FULL_ROWS
from ..common.sorting import FEWEST_ROWS, TABLES
from ..formats import FORMATS, Dense, four_bit_rounding, fp8_quantizer
from ..plans import gating, passes, routing
from ..plans.call import LAYER, TOKEN_ROWS, Call, Operands
from . import torch_passes

LAYOUT = 2
"""Grows when the sizes of a routing's tables change. As an argument it is in the keys of torch's
compile caches, which would otherwise keep the sizes of an earlier release."""
_OPERANDS = len(Operands._fields)
_ARRAYS = _OPERANDS + 2
_TENSORS = _ARRAYS + len(TABLES)
_CALL = (
    "Tensor? input, Tensor? weights, Tensor? bias, Tensor? route_weights, Tensor? down_weights,"
    " Tensor? down_bias, Tensor? scales, Tensor? down_scales, Tensor slots, Tensor owners,"
    " Tensor positions, Tensor? queue, str kind, SymInt top_k,"
    " SymInt experts, SymInt? home, bool allow_large_weights, str function, bool gated,"
    " bool interleaved, float? limit, float alpha, float offset"
)
"""The schema of a Call."""
_LATER = (
    "Tensor? other_scales=None, Tensor? other_down_scales=None, str format='fp8',"
    " str down_format='fp8', bool limit_after=False, float? gate_cap=None, float? up_cap=None"
)
"""The rest of it, which follows an op's own three arguments. Weights without scales are dense."""
_DEFAULTS = None, None, "fp8", "fp8", False, None, None
_OWN = slice(_CALL.count(",") + 1, _CALL.count(",") + 4)


def flatten(call: Call) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments of _CALL, and those of _LATER."""
    routes, own, (formats, arrays) = call.routes, call.activation, call.operands.flattened()
    sizes = routes.top_k, routes.experts, routes.home, bool(call.allow_large_weights)
    activation = own.function, own.gated, own.interleaved, own.limit, own.alpha, own.offset
    tables = (*routes.tables, None)[: len(TABLES)]
    before = *arrays[:_ARRAYS], *tables, call.kind, *sizes, *activation
    return before, (*arrays[_ARRAYS:], *formats, own.limit_after, own.gate_cap, own.up_cap)


def _later(flat: Any) -> tuple[Any, ...]:
    """torch leaves out the last arguments where they have their defaults."""
    given = flat[_OWN.stop :]
    return *given, *_DEFAULTS[len(given) :]


def _unflatten(flat: Any) -> Call:
    later, tables = _later(flat), [table for table in flat[_ARRAYS:_TENSORS] if table is not None]
    kind, top_k, experts, home, large, *settings = flat[_TENSORS : _OWN.start]
    routes = routing.Routes(tables[2].shape[0] // max(top_k, 1), top_k, experts, tables, home)
    operands = Operands.unflattened(later[2:4], (*flat[:_ARRAYS], *later[:2]))
    return Call(kind, operands, routes, large, _activation(*settings, *later[4:]))


@lru_cache(64)
def _activation(*settings: Any) -> Activation:
    return Activation(**{f.name: v for f, v in zip(fields(Activation), settings, strict=True)})


@torch_op.define(
    "moe_route",
    "(Tensor ids, SymInt experts, SymInt? stream, int layout=1)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _route(ids: Tensor, experts: int, stream: int | None, *_: int) -> tuple[Tensor, ...]:
    tables = _tables(ids, min(experts, MOST_EXPERTS))  # more are refused below
    with torch_op.joined(stream, ids):
        routing.run(ids, experts, tables, stream=stream, joined=True)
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


@torch_op.define("moe_quantize", "(Tensor weights, str per, SymInt? stream) -> (Tensor, Tensor)")
def _quantize(weights: Tensor, per: str, stream: int | None) -> tuple[Tensor, Tensor]:
    with torch_op.joined(stream, weights):
        arrays = fp8_quantizer.quantize(weights, per, stream=stream, joined=True).arrays
    return arrays["values"], arrays["scales"]


@_quantize.register_fake
def _quantize_shapes(weights: Tensor, per: str, stream: int | None) -> tuple[Tensor, Tensor]:
    shape = tuple(extent(weights, axis) for axis in range(3))
    values = weights.new_empty(shape, dtype=torch.float8_e4m3fn)
    return values, weights.new_empty(fp8_quantizer.scales_shape(shape, per), dtype=torch.float32)


@torch_op.define("moe_pack", "(Tensor weights, str format, int group, SymInt? stream) -> Tensor[]")
def _pack(weights: Tensor, format: str, group: int, stream: int | None) -> list[Tensor]:
    with torch_op.joined(stream, weights):
        return four_bit_rounding.pack(weights, format, group, stream, joined=True)


@_pack.register_fake
def _pack_shapes(weights: Tensor, format: str, group: int, stream: int | None) -> list[Tensor]:
    own: Any = FORMATS[format]
    shape, dtype = tuple(extent(weights, axis) for axis in range(3)), str(weights.dtype)
    specs = own.stored_as(shape, dtype.removeprefix("torch."), group)
    return [weights.new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]


@torch_op.define("moe_unpack", "(Tensor[] arrays, str format, str dtype, SymInt? stream) -> Tensor")
def _unpack(arrays: list[Tensor], format: str, dtype: str, stream: int | None) -> Tensor:
    with torch_op.joined(stream, arrays[0]):
        weights = FORMATS[format].from_arrays(arrays)
        return four_bit_rounding.unpack(weights, dtype, stream=stream, joined=True).arrays["out"]


@_unpack.register_fake
def _unpack_shapes(arrays: list[Tensor], format: str, dtype: str, stream: int | None) -> Tensor:
    shape = extent(values := arrays[0], 0), extent(values, 1), FORMATS[format].in_features(values)
    return values.new_empty(shape, dtype=getattr(torch, dtype))


@torch_op.define(
    "moe_gate",
    "(Tensor logits, SymInt top_k, str scoring, bool renormalize, SymInt? stream,"
    " Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, float scale=1.0)"
    " -> (Tensor, Tensor)",
)
def _gate(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    stream: int | None,
    bias: Tensor | None = None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    with torch_op.joined(stream, logits):
        rule = gating.Rule(top_k, scoring, renormalize, *rest)
        return gating.forward(logits, bias, rule, stream, joined=True)


@_gate.register_fake
def _gate_shapes(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    shape = extent(logits, 0), torch.sym_max(top_k, 1)
    return tuple(logits.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32))


_gate_backward = torch_op.define(
    "moe_gate_backward",
    "(Tensor logits, Tensor ids, Tensor weights, Tensor upstream, str scoring, bool renormalize,"
    " float scale=1.0) -> Tensor",
)(gating.backward)
_gate_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _save_gate(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.options = *inputs[2:4], *inputs[8:]


def _differentiate_gate(ctx: Any, _: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    torch_op.refuse_second_order("tilekit.moe")
    gradient = _gate_backward(*ctx.saved_tensors, upstream, *ctx.options)
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


_gate.register_autograd(_differentiate_gate, setup_context=_save_gate)


@torch_op.define(
    "moe_forward",
    f"({_CALL}, Tensor? out, bool training, SymInt? stream, {_LATER}) -> (Tensor, Tensor)",
)
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    """The result and the preactivations, which are of rank 1 if there are none.

    `out` is only checked.
    """
    call, (out, for_training, stream) = _unflatten(args), args[_OWN]
    if out is not None:
        passes.check_forward(call, out)
    with torch_op.joined(stream, call.operands.input):
        arrays = passes.forward(call, None, for_training, stream=stream, joined=True).arrays
    return arrays["out"], arrays.get("preactivations", arrays["out"].new_empty(0))


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    given, routes = (
        Operands(*args[:_OPERANDS]),
        args[_ARRAYS + TABLES.index("positions")].shape[0],
    )
    is_layer, (out, for_training, _) = args[_TENSORS] == LAYER, args[_OWN]
    kept = routes, extent(given.weights, 1)
    shape = (extent(given.input, 0), extent(given.down_weights, 1)) if is_layer else kept
    result = given.input.new_empty(shape if out is None else out.shape)
    return result, given.input.new_empty(kept if is_layer and for_training else 0)


@torch_op.define(
    "moe_backward",
    f"({_CALL}, Tensor gradient, Tensor preactivations, bool[] wanted, {_LATER}) -> Tensor[]",
)
def _backward(*args: Any) -> list[Tensor]:
    """The wanted gradients alone."""
    gradient, preactivations, wanted = args[_OWN]
    kept = preactivations if preactivations.dim() == 2 else None
    gradients = torch_passes.backward(_unflatten(args), gradient, kept, wanted[:_OPERANDS])
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _backward_shapes(*args: Any) -> list[Tensor]:
    given, (gradient, _, wanted) = Operands(*args[:_OPERANDS]), args[_OWN]
    kind, top_k = args[_TENSORS : _TENSORS + 2]
    rows = extent(gradient, 0) // (top_k if kind == TOKEN_ROWS else 1)

    def like(operand: Tensor | None) -> Tensor:
        if operand is None:  # an input that was not saved
            format = Dense if args[_OPERANDS] is None else FORMATS[_later(args)[2]]
            return gradient.new_empty(rows, format.in_features(given.weights))
        if operand.dim() == 3 and not operand.is_contiguous():
            return operand.new_empty(operand.mT.shape).mT
        return operand.new_empty(operand.shape)

    return [like(operand) for operand, is_wanted in zip(given, wanted, strict=False) if is_wanted]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    later, preactivations = _later(inputs), output[1]
    ctx.wanted = [x is not None and x.requires_grad for x in inputs[:_OPERANDS]]
    is_needed = torch_passes.needs_input(inputs[_TENSORS], ctx.wanted, preactivations.dim() == 2)
    x = inputs[0] if is_needed else None
    ctx.save_for_backward(x, *inputs[1:_TENSORS], preactivations, *later[:2])
    ctx.options, ctx.later = inputs[_TENSORS : _OWN.start], later[2:]
    ctx.mark_non_differentiable(preactivations)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    torch_op.refuse_second_order("tilekit.moe")
    arity = len(ctx.needs_input_grad)
    if gradient is None:
        return (None,) * arity
    *tensors, preactivations = (saved := ctx.saved_tensors)[:-2]
    own = gradient, preactivations, ctx.wanted
    found = iter(_backward(*tensors, *ctx.options, *own, *saved[-2:], *ctx.later))
    gradients = [next(found) if is_wanted else None for is_wanted in ctx.wanted]
    return *gradients, *[None] * (arity - _OPERANDS)


_forward.register_autograd(_differentiate, setup_context=_save)
