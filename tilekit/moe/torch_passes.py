"""The forward and backward passes on torch tensors, for autograd, the ops and several ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError, CompilerError, RecompileError, TilekitError
from . import passes
from .requests import LAYER, Call, Operands


def forward(call: Call, stream: Any = None) -> tuple[Tensor, Tensor | None]:
    """The result, and a layer's preactivations."""
    try:
        arrays = passes.forward(call, None, stream, for_training=True)
    except (RecompileError, CompilerError):
        # A server that was warmed for inference may have left autograd on. It must still serve.
        arrays = passes.forward(call, None, stream)
    return arrays["out"], arrays.get("preactivations")


def to_save(
    kind: str, operands: Operands, wanted: Sequence[bool], has_preactivations: bool
) -> Operands:
    """Frozen experts do not keep their input alive."""
    wants = Operands(*wanted)
    needs_input = not has_preactivations if kind == LAYER else wants.route_weights
    return operands if wants.weights or needs_input else operands._replace(input=None)


def backward(
    call: Call, out_gradient: Tensor, preactivations: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each operand that is wanted, with the operand's strides."""
    if call.kind == LAYER and preactivations is None:
        preactivations = passes.forward(call, None, None, for_training=True)["preactivations"]
    arrays = passes.backward(call, out_gradient.contiguous(), preactivations, wanted)
    gradients: list[Tensor | None] = [None] * len(wanted)
    for position, (name, operand) in enumerate(zip(call.names, call.operands, strict=False)):
        if wanted[position]:
            gradient = arrays[f"{name}_gradient"]
            if gradient.dim() == 3 and not operand.is_contiguous():
                gradient = gradient.mT
            gradients[position] = gradient if call.routes.tokens else gradient.zero_()
    return gradients


def refuse_fp8_gradients(call: Call) -> None:
    given, names = call.operands, Operands(*call.names)
    stacks = (
        (names.weights, given.weights, given.scales),
        (names.down_weights, given.down_weights, given.down_scales),
    )
    for name, values, scales in stacks if torch.is_grad_enabled() else ():
        for part, array in (("values", values), ("scales", scales)):
            if scales is not None and isinstance(array, Tensor) and array.requires_grad:
                raise ArgumentError(
                    f"Argument `{name}.{part}` requires a gradient, and FP8 weights have none. Call"
                    " requires_grad_(False) on it, use torch.no_grad(), or train bfloat16 weights."
                )


def refuse_second_order() -> None:
    """Autograd is on during a backward pass only if the gradients are to be differentiated."""
    if torch.is_grad_enabled():
        raise TilekitError(
            "tilekit.moe has no second derivatives, and this backward pass has create_graph=True."
            " Leave that off, or compute these experts with plain torch."
        )
