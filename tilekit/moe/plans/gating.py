"""Top-k gating and its gradient: the checks and the launches."""

from dataclasses import dataclass
from typing import Any

from ... import arrays
from ...errors import ArgumentError
from ...ops.operation import Operation
from ...ops.plan import Named, Plan
from ...ops.running import Request, Runner
from ..common import checks
from ..common.configs import GatingConfig, power_of_two
from ..kernels import gating

_SCORINGS = ("softmax", "sigmoid")
_LOGITS_PER_BLOCK = 512


def check(logits: Any, top_k: Any, scoring: Any, renormalize: Any) -> Request:
    view = checks.array("logits", logits, ("float32", *checks.HALF_FLOATS), ("tokens", "experts"))
    tokens, experts = view.shape
    if not 1 <= experts <= checks.MOST_EXPERTS:
        raise ArgumentError(
            f"Argument `logits` has shape {view.shape}. Pass 1 to {checks.MOST_EXPERTS} experts."
        )
    checks.fits_i32("The element count of `logits`", tokens * experts)
    top_k = checks.count("top_k", top_k, experts, ", the number of experts in `logits`")
    check_scoring(scoring, renormalize)
    return Request(Gating(top_k, experts, view.dtype, scoring, renormalize), tokens, [view])


def check_scoring(scoring: Any, renormalize: Any) -> None:
    if scoring not in _SCORINGS:
        raise ArgumentError(f"Argument `scoring` is {scoring!r}. Pass 'softmax' or 'sigmoid'.")
    if not isinstance(renormalize, bool):
        raise ArgumentError(f"Argument `renormalize` is {renormalize!r}. Pass True or False.")


def check_backward(
    logits: Any, ids: Any, weights: Any, upstream: Any, scoring: str, renormalize: bool
) -> Request:
    operation, tokens, views, *_ = check(logits, ids.shape[1], scoring, renormalize)
    brought = {"topk_ids": ids, "route_weights": weights, "route_weights_gradient": upstream}
    views += [arrays.require(name, array) for name, array in brought.items()]
    return Request(GatingBackward(**vars(operation)), tokens, views)


_forward, _backward = Runner(check), Runner(check_backward)


def forward(
    logits: Any, top_k: Any, scoring: Any, renormalize: Any, stream: Any, joined: bool = False
) -> tuple[Any, Any]:
    results = _forward(logits, top_k, scoring, renormalize, stream=stream, joined=joined).arrays
    return results["topk_ids"], results["route_weights"]


def backward(
    logits: Any, ids: Any, weights: Any, upstream: Any, scoring: str, renormalize: bool
) -> Any:
    result = _backward(logits, ids, weights, upstream.contiguous(), scoring, renormalize)
    return result.arrays["logits_gradient"]


@dataclass(frozen=True)
class Gating(Operation):
    name = "moe.gating"
    top_k: int
    experts: int
    logits_dtype: str
    scoring: str
    renormalize: bool

    def fill(self, plan: Plan, tokens: int) -> None:
        grid, arrays, config = self._launch(plan, tokens)
        plan.launch(gating.choose_experts, grid, *arrays, config)

    def _launch(self, plan: Plan, tokens: int) -> tuple[tuple[int], list[Named], GatingConfig]:
        lanes = power_of_two(self.experts)
        sizes = max(1, _LOGITS_PER_BLOCK // lanes), lanes, power_of_two(self.top_k)
        config = GatingConfig(self.experts, self.top_k, self.scoring, self.renormalize, *sizes)
        arrays = [
            plan.array("logits", self.logits_dtype, tokens, self.experts),
            plan.array("topk_ids", "int32", tokens, self.top_k),
            plan.array("route_weights", "float32", tokens, self.top_k),
        ]
        return (-(-tokens // config.tokens),), arrays, config


@dataclass(frozen=True)
class GatingBackward(Gating):
    name = "moe.gating_backward"

    def fill(self, plan: Plan, tokens: int) -> None:
        grid, arrays, config = self._launch(plan, tokens)
        upstream = plan.array("route_weights_gradient", "float32", tokens, self.top_k)
        out = plan.array("logits_gradient", self.logits_dtype, tokens, self.experts)
        plan.launch(gating.logits_gradient, grid, *arrays, upstream, out, config, early=False)
