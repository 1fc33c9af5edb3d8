"""The forward and backward passes on torch tensors, for autograd, the ops and several ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays import require
from ..core.arguments import ALIGNMENT
from ..errors import CompilerError, RecompileError, TilekitError
from . import execution, requests
from .plan import MoeOperation
from .requests import LAYER, Call, Operands, Request

_MOST_CHECKED = 4096
_checked: dict[Any, tuple[MoeOperation, str, dict[str, Any]]] = {}
"""A call's operation, its first array, and the shape and strides under which the plan sees each."""


def forward(call: Call, stream: Any = None) -> tuple[Tensor, Tensor | None]:
    """The result, and a layer's preactivations."""
    try:
        arrays = _run(call, {}, None, lambda: requests.forward(call, for_training=True), stream)
    except (RecompileError, CompilerError):
        # A server that was warmed for inference may have left autograd on. It must still serve.
        arrays = execution.run(requests.forward(call), stream)
    return arrays["out"], arrays.get("preactivations")


def _run(
    call: Call,
    others: dict[str, Any],
    wanted: tuple[bool, ...] | None,
    check: Callable[[], Request],
    stream: Any,
) -> dict[str, Any]:
    """Checks each kind of call once. A small model's training step would wait for the checks."""
    given, routes = others | dict(zip(call.names, call.operands, strict=False)), call.routes
    options = call.kind, call.activation, bool(call.allow_large_weights), routes[:3], wanted
    try:
        key = options, routes.tables[0].get_device(), *map(_traits, given.values())
    except (AttributeError, RuntimeError):  # another library's array, or one without memory
        return execution.run(check(), stream)
    if known := _checked.get(key):
        operation, first, layouts = known
        vouched = {
            name: given[name].as_strided(*layout) if layout else given[name]
            for name, layout in layouts.items()
        }
        views = [require(first, given[first])]
        return execution.run(Request(operation, routes.tokens, views, routes, vouched), stream)
    request = check()
    arrays = execution.run(request, stream)
    layouts = {
        name: None if arrays[name] is given[name] else (arrays[name].shape, arrays[name].stride())
        for name in given.keys() & arrays.keys()
    }
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    _checked[key] = request.operation, request.views[0].name, layouts
    return arrays


def _traits(tensor: Tensor | None) -> Any:
    """All that the checks and the plan depend on."""
    if tensor is None:
        return None
    memory = tensor.device, tensor.data_ptr() % ALIGNMENT, tensor.untyped_storage().nbytes()
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), memory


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
        arrays = execution.run(requests.forward(call, for_training=True), None)
        preactivations = arrays["preactivations"]
    upstream = out_gradient.contiguous()
    arrays = _run(
        call,
        {"out_gradient": upstream, "preactivations": preactivations},
        tuple(wanted),
        lambda: requests.backward(call, upstream, preactivations, wanted),
        None,
    )
    gradients: list[Tensor | None] = [None] * len(wanted)
    for position, (name, operand) in enumerate(zip(call.names, call.operands, strict=False)):
        if wanted[position]:
            gradient = arrays[f"{name}_gradient"]
            if gradient.dim() == 3 and not operand.is_contiguous():
                gradient = gradient.mT
            gradients[position] = gradient if call.routes.tokens else gradient.zero_()
    return gradients


def gating_backward(
    logits: Tensor, ids: Tensor, weights: Tensor, upstream: Tensor, scoring: str, renormalize: bool
) -> Tensor:
    request = requests.gating(logits, ids.shape[1], scoring, renormalize)
    request = requests.gating_backward(request, ids, weights, upstream.contiguous())
    return execution.run(request, None)["logits_gradient"]


def refuse_second_order() -> None:
    """Autograd is on during a backward pass only if the gradients are to be differentiated."""
    if torch.is_grad_enabled():
        raise TilekitError(
            "tilekit.moe has no second derivatives, and this backward pass has create_graph=True."
            " Leave that off, or compute these experts with plain torch."
        )
