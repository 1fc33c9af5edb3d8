"""`grouped_matmul` as torch ops. What `torch_ops.py` says of ops holds for these too."""

from typing import Any

from torch import Tensor

from ...ops import torch_op
from ...ops.torch_op import extent
from ..formats import FORMATS
from ..plans import grouped
from . import torch_passes

_CALL = "Tensor? rows, Tensor values, Tensor? scales, Tensor? other_scales, Tensor ends, str format"


def _call(args: tuple[Any, ...], allow_large_weights: bool) -> grouped.Call:
    rows, *arrays, ends, format = args[:6]
    return grouped.Call(rows, FORMATS[format].from_arrays(arrays), ends, allow_large_weights)


@torch_op.define("moe_grouped", f"({_CALL}, bool allow_large_weights, SymInt? stream) -> Tensor")
def _forward(*args: Any) -> Tensor:
    with torch_op.joined(stream := args[7], args[0]):
        return grouped.forward(_call(args, args[6]), stream=stream, joined=True).arrays["out"]


@_forward.register_fake
def _forward_shape(rows: Tensor, values: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(extent(rows, 0), extent(values, 1))


@torch_op.define("moe_grouped_backward", f"({_CALL}, Tensor gradient, bool of_rows) -> Tensor[]")
def _backward(*args: Any) -> list[Tensor]:
    """The wanted gradients alone."""
    found = torch_passes.grouped_backward(_call(args, True), *args[6:])
    return [gradient for gradient in found if gradient is not None]


@_backward.register_fake
def _backward_shapes(rows: Tensor | None, values: Tensor, *rest: Any) -> list[Tensor]:
    format, gradient, of_rows = rest[3:]
    found = [gradient.new_empty(gradient.shape[0], FORMATS[format].in_features(values))] * of_rows
    if rows is None:
        return found
    is_transposed = not values.is_contiguous()
    return [
        *found,
        values.new_empty(values.mT.shape).mT if is_transposed else values.new_empty(values.shape),
    ]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.wanted, ctx.format = [own.requires_grad for own in inputs[:2]], inputs[5]
    ctx.save_for_backward(inputs[0] if ctx.wanted[1] else None, *inputs[1:5])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    torch_op.refuse_second_order("tilekit.moe")
    found = iter(_backward(*ctx.saved_tensors, ctx.format, gradient, ctx.wanted[0]))
    return *(next(found) if is_wanted else None for is_wanted in ctx.wanted), *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
