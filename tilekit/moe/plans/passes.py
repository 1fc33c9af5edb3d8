"""The forward and the backward pass of a Call, whether it is a matmul or a layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import arrays, symbolic
from ...arrays import contiguous
from ...ops.plan import Spec
from ...ops.running import Request, Runner
from . import layer, matmul
from .call import LAYER, NAMES, ROUTED_ROWS, Call


def check_forward(call: Call, out: Any = None, for_training: bool = False) -> Request:
    symbolic.mark_sizes(*call.routes[:3])
    return layer.check(call, out, for_training) if call.kind == LAYER else matmul.check(call, out)


def check_backward(
    call: Call, out_gradient: Any, preactivations: Any, wanted: Sequence[bool]
) -> Request:
    """`wanted` has a flag for each operand. The input is None if no wanted gradient needs it."""
    gradient, x = arrays.require("out_gradient", out_gradient), call.operands.input
    if x is None:
        rows = call.routes.tokens * (call.routes.top_k if call.kind == ROUTED_ROWS else 1)
        shape = rows, call.stack("weights")[0].shape[2]
        unread = replace(gradient, shape=shape, strides=contiguous(shape), is_own=True)
        call = call._replace(operands=call.operands._replace(input=unread))
    request = check_forward(call)
    views = [gradient, *request.views[x is None :]]
    if call.kind == LAYER:
        views.append(arrays.require("preactivations", preactivations))
    names = " ".join(
        name for name, is_wanted in zip(NAMES[call.kind], wanted, strict=False) if is_wanted
    )
    fields: dict[str, Any] = {"out": Spec.of(gradient, batched=True), "wanted": names}
    kind = layer.LayerBackward if call.kind == LAYER else matmul.MatmulBackward
    return request._replace(operation=kind(**vars(request.operation) | fields), views=views)


forward, backward = Runner(check_forward), Runner(check_backward)
forward_with_routing = Runner(layer.check_with_routing)
