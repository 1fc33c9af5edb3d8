"""The calls for models of transformers, which each imports only when it is made."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .integrations.transformers.models import ExpertsPath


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
        from .integrations.transformers import models
    except ImportError as error:
        error.add_note("tilekit needs transformers 5.17: pip install 'transformers>=5.17'.")
        raise
    return models
