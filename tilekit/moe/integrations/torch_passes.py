"""The forward and backward passes on torch tensors, for autograd, the ops and several ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import ArgumentError, CompilerError, RecompileError
from ..formats import format_of
from ..plans import grouped, passes
from ..plans.call import LAYER, NAMES, Call, Operands


def forward(call: Call, stream: Any = None) -> tuple[Tensor, Tensor | None]:
    """The result, and a layer's preactivations."""
    try:
        arrays = passes.forward(call, None, True, stream=stream).arrays
    except (RecompileError, CompilerError):
        # A server that was warmed for inference may have left autograd on. It must still serve.
        arrays = passes.forward(call, None, stream=stream).arrays
    return arrays["out"], arrays.get("preactivations")


def needs_input(kind: str, wanted: Sequence[bool], has_preactivations: bool) -> bool:
    """Frozen experts do not keep their input alive for the backward pass."""
    wants = Operands(*wanted)
    return wants.weights or (not has_preactivations if kind == LAYER else wants.route_weights)


def backward(
    call: Call, out_gradient: Tensor, preactivations: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each operand that is wanted, with the operand's strides."""
    if call.kind == LAYER and preactivations is None:
        preactivations = passes.forward(call, None, True).arrays["preactivations"]
    arrays = passes.backward(call, out_gradient.contiguous(), preactivations, (*wanted,)).arrays
    gradients: list[Tensor | None] = [None] * len(wanted)
    for position, (name, operand) in enumerate(zip(NAMES[call.kind], call.operands, strict=False)):
        if wanted[position]:
            gradient = arrays[f"{name}_gradient"]
            if gradient.dim() == 3 and not operand.is_contiguous():
                gradient = gradient.mT
            gradients[position] = gradient if call.routes.tokens else gradient.zero_()
    return gradients


def grouped_backward(
    call: grouped.Call, out_gradient: Tensor, wants_rows: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The weights get a gradient if the call has its rows."""
    arrays = grouped.backward(call, out_gradient.contiguous(), wants_rows).arrays
    if (of_weights := arrays.get("weights_gradient")) is not None:
        of_weights = of_weights if call.weights.is_contiguous() else of_weights.mT
        of_weights = of_weights if out_gradient.shape[0] else of_weights.zero_()
    return arrays.get("rows_gradient"), of_weights


def refuse_frozen_formats(call: Call) -> None:
    given, names = call.operands, NAMES[call.kind]
    refuse_frozen(names.weights, given.weights)
    refuse_frozen(names.down_weights, given.down_weights)


def refuse_frozen(name: str, weights: Any) -> None:
    format = format_of(weights)
    for part in () if format.is_trainable or not torch.is_grad_enabled() else format.parts:
        if isinstance(array := getattr(weights, part), Tensor) and array.requires_grad:
            raise ArgumentError(
                f"Argument `{name}.{part}` requires a gradient, and {format.name.upper()} weights"
                " have none. Call requires_grad_(False) on it, use torch.no_grad(), or train"
                " bfloat16 weights."
            )
