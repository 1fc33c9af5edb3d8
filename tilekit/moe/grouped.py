"""The grouped matmul of rows that are already sorted by expert."""

from typing import Any

from .integrations import dispatch
from .plans.grouped import Call


def grouped_matmul(
    rows: Any, weights: Any, ends: Any, *, stream: Any = None, allow_large_weights: bool = False
) -> Any:
    """Multiplies the rows from `ends[e - 1]` up to `ends[e]` by expert `e`'s transposed weights.

    `rows` is bf16 or fp16 `[rows, in_features]`, `weights` is `[experts, out_features,
    in_features]` in any format, and `ends` is int32 `[experts]`, on the same device. Rows past the
    last end give zeros. On torch tensors it is differentiable, and stands in for
    `torch._grouped_mm(rows, weights.mT, ends)`.
    """
    return dispatch.grouped_matmul(Call(rows, weights, ends, allow_large_weights), stream)
