"""Mixture-of-Experts layers, for inference and training. The same kernels run on both backends."""

from .activation import Activation
from .fp8 import Fp8Weights
from .gating import topk_gating
from .integrations import expert_parallel_layer, register_transformers
from .layer import expert_layer
from .matmul import MoeInputMode, routed_grouped_matmul
from .routing import MoeRouting
from .warmup import warmup_routed_grouped_matmul, warmup_token_counts, warmup_topk_gating

__all__ = [
    "Activation",
    "Fp8Weights",
    "MoeInputMode",
    "MoeRouting",
    "expert_layer",
    "expert_parallel_layer",
    "register_transformers",
    "routed_grouped_matmul",
    "topk_gating",
    "warmup_routed_grouped_matmul",
    "warmup_token_counts",
    "warmup_topk_gating",
]
