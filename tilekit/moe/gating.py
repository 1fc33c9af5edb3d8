"""From router logits to the ids and weights of each token's experts."""

from typing import Any

from .integrations import dispatch


def topk_gating(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The int32 ids and float32 weights, each `[tokens, top_k]`, of the largest `logits`.

    The best comes first, and of equals the lowest id. A weight is the expert's "softmax" or
    "sigmoid" score. With `renormalize`, a token's weights add up to one.
    """
    return dispatch.gate(logits, top_k, scoring, renormalize, stream)
