"""Routed Mixture-of-Experts matmuls in bf16. The same kernels run on both backends."""

from .layer import expert_layer
from .matmul import MoeInputMode, routed_grouped_matmul
from .routing import MoeRouting
from .warmup import warmup_routed_grouped_matmul, warmup_token_counts

__all__ = [
    "MoeInputMode",
    "MoeRouting",
    "expert_layer",
    "routed_grouped_matmul",
    "warmup_routed_grouped_matmul",
    "warmup_token_counts",
]
