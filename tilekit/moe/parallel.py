"""The layer with its experts spread over several ranks."""

from typing import Any

from .activation import SWIGLU, Activation
from .plans.call import Operands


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
    from .integrations import torch_distributed

    operands = Operands(
        input, gate_up_weights, gate_up_bias, route_weights, down_weights, down_bias
    )
    return torch_distributed.layer(operands, topk_ids, activation, allow_large_weights, group)
