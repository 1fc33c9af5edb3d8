"""The MoE calls beside plain torch, with no tolerance chosen by hand."""

import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional

from tilekit import moe
from tilekit.testing import assert_matches, strategies

HALF, SIZES = torch.bfloat16, {"t": [1, 3, 40, 130], "k": [1, 2], "e": [1, 5], "h": [24, 72]}


def operands(*shapes, dtype, **sizes):
    return strategies.operands(*shapes, dtype=dtype, layouts=["contiguous", "misaligned"], **sizes)


def routed(rows, weights, ids):
    """[tokens, top_k, n], with zeros for the inactive routes."""
    return torch.einsum("tki,tkni->tkn", rows, weights[ids.clamp(0)]) * (ids >= 0)[..., None]


@settings(max_examples=8)
@given(operands("t e", dtype=torch.float32, t=[1, 33], e=[2, 7, 40], values=["normal", "large"]))
def test_gating(operands):
    def reference(logits):
        ids = logits.topk(2).indices
        return ids, logits.softmax(1).gather(1, ids)

    assert_matches(lambda x: moe.topk_gating(x, 2), reference, *operands, gradients=True)


@pytest.mark.exhaustive
@settings(max_examples=8)
@given(operands("t h", "e 40 h", "t k in -1..e", dtype=[HALF, HALF, torch.int32], **SIZES))
def test_the_matmul(operands):
    def function(x, weights, ids):
        routing = moe.MoeRouting(ids, len(weights))
        return moe.routed_grouped_matmul(x, weights, routing, moe.MoeInputMode.TOKEN_ROWS)

    def reference(x, weights, ids):
        return routed(x[:, None].expand(*ids.shape, -1), weights, ids).flatten(0, 1)

    assert_matches(function, reference, *operands, gradients=True)


@pytest.mark.exhaustive
@settings(max_examples=8)
@given(
    operands(
        *("t h", "e 2*i h", "e h i", "t k", "t k in -1..e"),
        dtype=[HALF] * 4 + [torch.int64],
        i=[16, 40],
        **SIZES,
    )
)
def test_the_layer(operands):
    def function(x, gate_up, down, weights, ids):
        return moe.expert_layer(x, gate_up, down, moe.MoeRouting(ids, len(down)), weights)

    def reference(x, gate_up, down, weights, ids):
        gate, up = routed(x[:, None].expand(*ids.shape, -1), gate_up, ids).chunk(2, -1)
        return (routed(functional.silu(gate) * up, down, ids) * weights[..., None]).sum(1)

    assert_matches(function, reference, *operands, gradients=True)
