"""The calls that need torch or transformers. Each imports them only when it is made."""

from typing import TYPE_CHECKING, Any

from . import fp8
from .activation import SWIGLU, Activation

if TYPE_CHECKING:
    from .transformers_models import ExpertsPath


def register_transformers() -> None:
    """Makes `experts_implementation="tilekit"` available to every transformers model."""
    _transformers_models().register()


def explain_experts(model: Any, *, input_dtype: Any = None) -> "list[ExpertsPath]":
    """For each MoE layer of a transformers model, its `layer` name, its `path` and the `reason`.

    `input_dtype` is that of the hidden states, by default the model's own.
    """
    return _transformers_models().explain(model, input_dtype)


def _transformers_models() -> Any:
    try:
        from . import transformers_models
    except ImportError as error:
        error.add_note("tilekit needs transformers 5.17: pip install 'transformers>=5.17'.")
        raise
    return transformers_models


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
