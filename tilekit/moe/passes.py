"""Each pass of the MoE calls, on its warm path where it has one."""

from collections.abc import Sequence
from typing import Any

from . import repeats, requests
from .repeats import Done
from .requests import Call


def gate(
    logits: Any, top_k: Any, scoring: Any, renormalize: Any, stream: Any, joined: bool = False
) -> tuple[Any, Any]:
    results = repeats.run(
        # By repr, since True and 1.0 equal 1 and are mistakes, and a tensor can change.
        ("gate", repr((top_k, scoring, renormalize))),
        ("logits",),
        (logits,),
        None,
        lambda: requests.gating(logits, top_k, scoring, renormalize),
        stream,
        joined,
    ).results
    return results["topk_ids"], results["route_weights"]


def gate_backward(
    logits: Any, ids: Any, weights: Any, upstream: Any, scoring: str, renormalize: bool
) -> Any:
    def check() -> requests.Request:
        forward = requests.gating(logits, ids.shape[1], scoring, renormalize)
        return requests.gating_backward(forward, *operands[1:])

    names = "logits", "topk_ids", "route_weights", "route_weights_gradient"
    operands = logits, ids, weights, upstream.contiguous()
    done = repeats.run(("gate_backward", scoring, renormalize), names, operands, None, check, None)
    return done.results["logits_gradient"]


def route(ids: Any, experts: Any, stream: Any) -> Done:
    options = "route", repr(experts)
    return repeats.run(
        options, ("topk_ids",), (ids,), None, lambda: requests.route(ids, experts), stream
    )


def forward(
    call: Call, out: Any, stream: Any, for_training: bool = False, joined: bool = False
) -> dict[str, Any]:
    return repeats.run(
        (call.options, for_training),
        (*call.names, "out"),
        (*call.operands, out),
        call.routes,
        lambda: requests.forward(call, out, for_training),
        stream,
        joined,
    ).results


def backward(
    call: Call, out_gradient: Any, preactivations: Any, wanted: Sequence[bool]
) -> dict[str, Any]:
    return repeats.run(
        (call.options, tuple(wanted)),
        (*call.names, "out_gradient", "preactivations"),
        (*call.operands, out_gradient, preactivations),
        call.routes,
        lambda: requests.backward(call, out_gradient, preactivations, wanted),
        None,
    ).results
