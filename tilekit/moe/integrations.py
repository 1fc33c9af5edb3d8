"""The calls that need torch or transformers. Each imports them only when it is made."""

from typing import Any

from . import fp8
from .activation import SWIGLU, Activation


def register_transformers() -> None:
    """Makes `experts_implementation="tilekit"` available to every transformers model."""
    try:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        error.add_note("tilekit needs transformers 5.17: pip install 'transformers>=5.17'.")
        raise
    from .transformers_experts import experts_forward, fp8_experts_forward

    ExpertsInterface.register("tilekit", experts_forward)
    FP8ExpertsInterface.register("tilekit", fp8_experts_forward)


def expert_parallel_layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    topk_ids: Any,
    route_weights: Any,
    *,
    activation: Activation = SWIGLU,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    group: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """`expert_layer` over the ranks of a torch.distributed group, which all call it together.

    Each rank brings its own tokens, which may be none, and its own experts. `topk_ids` count
    through the experts of all ranks, in rank order.
    """
    from . import torch_distributed

    operands = fp8.operands(
        input, gate_up_weights, gate_up_bias, route_weights, down_weights, down_bias
    )
    return torch_distributed.layer(operands, topk_ids, activation, allow_large_weights, group)
