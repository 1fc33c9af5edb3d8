"""Top-k gating and its gradient: the checks and the launches."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from ... import arrays
from ...errors import ArgumentError
from ...ops.operation import Operation
from ...ops.plan import Named, Plan
from ...ops.running import Request, Runner
from ..common import checks
from ..common.configs import GatingConfig, power_of_two
from ..kernels import gating

_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_FLOATS = ("float32", *checks.HALF_FLOATS)
_LOGITS_PER_BLOCK, _LOGITS_PER_WARP = 256, 512
"""Within one warp, a choice needs no barrier."""


class Rule(NamedTuple):
    """How experts are chosen and weighted, as `topk_gating` was told."""

    top_k: Any
    scoring: Any
    renormalize: Any
    groups: Any = 1
    top_groups: Any = 1
    scale: Any = 1.0

    def checked(self) -> "Rule":
        """As far as that needs no logits."""
        if self.scoring not in _SCORINGS:
            raise ArgumentError(
                f"Argument `scoring` is {self.scoring!r}. Pass 'softmax', 'sigmoid' or"
                " 'sqrtsoftplus'."
            )
        if not isinstance(self.renormalize, bool):
            raise ArgumentError(
                f"Argument `renormalize` is {self.renormalize!r}. Pass True or False."
            )
        is_number = isinstance(self.scale, Real) and not isinstance(self.scale, bool)
        if not (is_number and 1e-30 < self.scale < 1e30):
            raise ArgumentError(f"Argument `scale` is {self.scale!r}. Pass a positive number.")
        return self._replace(scale=float(self.scale))


def check(logits: Any, bias: Any, rule: Rule) -> Request:
    view = checks.array("logits", logits, _FLOATS, ("tokens", "experts"))
    (tokens, experts), rule = view.shape, rule.checked()
    if not 1 <= experts <= checks.MOST_EXPERTS:
        raise ArgumentError(
            f"Argument `logits` has shape {view.shape}. Pass 1 to {checks.MOST_EXPERTS} experts."
        )
    checks.fits_i32("The element count of `logits`", tokens * experts)
    groups = checks.count("groups", rule.groups, experts, ", the number of experts in `logits`")
    if experts % groups:
        raise ArgumentError(f"Argument `groups` is {groups}. Pass a divisor of {experts} experts.")
    kept = checks.count("top_groups", rule.top_groups, groups, ", the number of `groups`")
    among = ", the number of experts in " + (
        "`logits`" if kept == groups else "`top_groups` groups"
    )
    top_k = checks.count("top_k", rule.top_k, experts // groups * kept, among)
    terms = [] if bias is None else [checks.array("bias", bias, _FLOATS, ("experts",))]
    for own in terms:
        checks.shape(own, (experts,), "one term for each expert in `logits`")
    options: Any = terms[0].dtype if terms else None, *((groups, kept) if kept < groups else (1, 1))
    operation = Gating(
        top_k, experts, view.dtype, rule.scoring, rule.renormalize, rule.scale, *options
    )
    return Request(operation, tokens, [view, *terms])


def check_backward(logits: Any, ids: Any, weights: Any, upstream: Any, *options: Any) -> Request:
    """`options` are the scoring, `renormalize` and the scale. The ids say all the rest."""
    scoring, renormalize, scale = options
    rule = Rule(ids.shape[1], scoring, renormalize, scale=scale)
    operation, tokens, views, *_ = check(logits, None, rule)
    brought = {"topk_ids": ids, "route_weights": weights, "route_weights_gradient": upstream}
    views += [arrays.require(name, array) for name, array in brought.items()]
    return Request(GatingBackward(**vars(operation)), tokens, views)


_forward, _backward = Runner(check), Runner(check_backward)


def forward(
    logits: Any, bias: Any, rule: Rule, stream: Any, joined: bool = False
) -> tuple[Any, Any]:
    results = _forward(logits, bias, rule, stream=stream, joined=joined).arrays
    return results["topk_ids"], results["route_weights"]


def backward(
    logits: Any,
    ids: Any,
    weights: Any,
    upstream: Any,
    scoring: str,
    renormalize: bool,
    scale: float = 1.0,
) -> Any:
    result = _backward(logits, ids, weights, upstream.contiguous(), scoring, renormalize, scale)
    return result.arrays["logits_gradient"]


@dataclass(frozen=True)
class Gating(Operation):
    name = "moe.gating"
    top_k: int
    experts: int
    logits_dtype: str
    scoring: str
    renormalize: bool
    scale: float = 1.0
    bias_dtype: str | None = None
    groups: int = 1
    top_groups: int = 1

    def fill(self, plan: Plan, tokens: int) -> None:
        grid, arrays, config = self._launch(plan, tokens)
        bias = plan.array("bias", self.bias_dtype, self.experts) if self.bias_dtype else None
        warps = max(1, config.expert_lanes // _LOGITS_PER_WARP)
        kernel = gating.choose_experts.replace_hints(num_worker_warps=warps)
        plan.launch(kernel, grid, *arrays, bias, config)

    def _launch(self, plan: Plan, tokens: int) -> tuple[tuple[int], list[Named], GatingConfig]:
        group_lanes = power_of_two(self.groups)
        lanes = group_lanes * power_of_two(self.experts // self.groups)
        sizes: Any = max(1, _LOGITS_PER_BLOCK // lanes), lanes, power_of_two(self.top_k)
        rest: Any = self.scale, self.groups, self.top_groups, group_lanes
        config = GatingConfig(
            self.experts, self.top_k, self.scoring, self.renormalize, *sizes, *rest
        )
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
