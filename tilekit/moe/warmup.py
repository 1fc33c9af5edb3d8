"""Warms routing, matmul and layer for every token count up to a maximum."""

from collections.abc import Callable
from typing import Any

from ..arrays import ArraySpec
from ..errors import ArgumentError
from ..serving import warmup as serving
from . import checks, tiles
from .layer import plan_layer
from .matmul import MoeInputMode, plan_matmul
from .routing import MoeRouting, check_ids, sort_routes
from .work import Work


def warmup_token_counts(
    max_tokens: int,
    top_k: int,
    expert_weights: Any,
    input_mode: MoeInputMode | None = None,
    *,
    weighted: bool | None = None,
    down_weights: Any = None,
    ids_dtype: Any = "int32",
    allow_large_weights: bool = False,
) -> serving.WarmupReport:
    """Warms the routing and the matmul, in parallel, and raises if anything fails.

    `input_mode` and `weighted` (whether there are route weights) default to both. With
    `down_weights`, it warms `expert_layer` in place of the matmul. Weights may be ArraySpecs.
    """
    for name, value in (("max_tokens", max_tokens), ("top_k", top_k)):
        if not hasattr(value, "__index__") or value < 1:
            raise ArgumentError(f"Argument `{name}` is {value!r}. Pass a positive int.")
    axes = ("experts", "out_features", "in_features")
    weights = checks.array("expert_weights", expert_weights, ("bfloat16",), axes)
    experts, _, k = weights.shape
    modes = list(MoeInputMode) if input_mode is None else [input_mode]
    weightings = (False, True) if weighted is None else (weighted,)
    everything = Work([weights], None, warming=True)

    def keys_for(tokens: int) -> list[Any]:
        ids, scales = (ArraySpec((tokens, top_k), dtype) for dtype in (ids_dtype, "float32"))
        sorting = Work([check_ids(ids, experts)], None, warming=True)
        sort_routes(sorting, ids, ids.shape, experts)
        routing, rest = MoeRouting(ids, experts), (None, None, allow_large_weights, True)
        if down_weights is not None:
            x = ArraySpec((tokens, k), "bfloat16")
            plans = [plan_layer(x, expert_weights, down_weights, routing, scales, *rest)]
        else:
            rows = {MoeInputMode.TOKEN_ROWS: tokens, MoeInputMode.ROUTED_ROWS: tokens * top_k}
            plans = [
                plan_matmul(
                    ArraySpec((rows.get(mode, 0), k), "bfloat16"),
                    expert_weights,
                    routing,
                    mode,
                    scales if scaled else None,
                    *rest,
                )
                for mode in modes
                for scaled in weightings
            ]
        keys = sorting.keys + [key for work, _ in plans for key in work.keys]
        everything.keys += keys
        return [tiles.tier(tokens * top_k, experts), *keys]

    _visit_steps(keys_for, 1, keys_for(1), int(max_tokens), keys_for(int(max_tokens)))
    return serving.run(everything.warm_jobs()).check()


def _visit_steps(
    function: Callable[[int], Any], low: int, at_low: Any, high: int, at_high: Any
) -> None:
    """Calls a step function on each of its steps. No value may come back after it has gone."""
    if at_low != at_high and high - low > 1:
        middle = (low + high) // 2
        at_middle = function(middle)
        _visit_steps(function, low, at_low, middle, at_middle)
        _visit_steps(function, middle, at_middle, high, at_high)
