"""Mixture-of-Experts layers, for inference and training. The same kernels run on both backends."""

from importlib import import_module
from typing import Any

from ..support.imports import after_import
from .activation import Activation
from .formats import Fp8Weights, Int4Weights, Mxfp4Weights, Nvfp4Weights
from .gating import topk_gating
from .grouped import grouped_matmul
from .layer import expert_layer
from .matmul import MoeInputMode, routed_grouped_matmul
from .models import explain_experts, register_transformers
from .parallel import expert_parallel_layer
from .routing import MoeRouting
from .warmup import (
    warmup_grouped_matmul,
    warmup_routed_grouped_matmul,
    warmup_token_counts,
    warmup_topk_gating,
)

__all__ = [
    "Activation",
    "Fp8Weights",
    "Int4Weights",
    "MoeInputMode",
    "MoeRouting",
    "Mxfp4Weights",
    "Nvfp4Weights",
    "expert_layer",
    "expert_parallel_layer",
    "explain_experts",
    "grouped_matmul",
    "register_transformers",
    "routed_grouped_matmul",
    "topk_gating",
    "warmup_grouped_matmul",
    "warmup_routed_grouped_matmul",
    "warmup_token_counts",
    "warmup_topk_gating",
]


def _register_ops(torch: Any) -> None:
    """A program that torch.export saved names them, so they must exist before it is loaded."""
    if hasattr(torch.library, "custom_op"):
        for module in ("torch_ops", "torch_grouped_ops"):
            import_module(f".integrations.{module}", __name__)


after_import("torch", _register_ops)
