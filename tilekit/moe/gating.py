"""From router logits to the ids and weights of each token's experts."""

from typing import Any

from .integrations import dispatch
from .plans.gating import Rule


def topk_gating(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The int32 ids and float32 weights, each `[tokens, top_k]`, of each token's best experts.

    An expert's score is the "softmax", the "sigmoid" or the "sqrtsoftplus" of its logit. Experts
    are chosen by score plus `bias`, from the best `top_groups` of so many `groups`. The best comes
    first, and of equals the lowest id. A weight is the score alone, times `scale`. With
    `renormalize`, a token's weights add up to `scale`.
    """
    rule = Rule(top_k, scoring, renormalize, groups, top_groups, scale)
    return dispatch.gate(logits, bias, rule, stream)
