from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from moe_problems import DEVICES

import tilekit
from tilekit import ArraySpec, TilekitError
from tilekit.moe import topk_gating, warmup_topk_gating

on_both = pytest.mark.parametrize("device", DEVICES)
KINDS = [(scoring, flag) for scoring in ("softmax", "sigmoid") for flag in (False, True)]


def check(logits, top_k, scoring, renormalize):
    leaf, exact = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    with nullcontext() if logits.is_cuda else tilekit.sanitize():
        ids, weights = topk_gating(leaf, top_k, scoring=scoring, renormalize=renormalize)
        weights.backward(upstream := torch.randn_like(weights))
    due_ids = exact.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    due = (exact.softmax(1) if scoring == "softmax" else exact.sigmoid()).gather(1, due_ids)
    due = due / due.sum(1, keepdim=True) if renormalize else due
    due.backward(upstream.double())
    torch.testing.assert_close(ids, due_ids.int())
    torch.testing.assert_close(weights, due.float(), rtol=2e-5, atol=1e-30)
    rounding = max(torch.finfo(logits.dtype).eps, 2e-5)
    torch.testing.assert_close(leaf.grad.double(), exact.grad, rtol=rounding, atol=2e-6)


@on_both
@pytest.mark.parametrize("kind", KINDS)
def test_1023_experts_with_ties_and_masked_logits(device, kind):
    torch.manual_seed(0)
    logits = torch.randint(-3, 3, (7, 1023), device=device).float()
    logits[1], logits[2, :1020], logits[3, -1], logits[4] = 0, -torch.inf, 50, logits[4] - 200
    logits[1, ::2] = -0.0
    check(logits, 10, *kind)


@on_both
@settings(max_examples=10)
@given(
    st.integers(0, 150),
    st.integers(1, 9) | st.integers(1, 1023),
    st.integers(1, 12),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(KINDS),
)
def test_any_sizes(device, tokens, experts, top_k, dtype, kind):
    torch.manual_seed(0)
    check(torch.randn(tokens, experts, device=device).mul(3).to(dtype), min(top_k, experts), *kind)


@pytest.mark.usefixtures("tilekit_backend")
def test_rows_that_are_not_finite_give_valid_distinct_ids():
    nan, inf = np.nan, np.inf
    rows = [[nan] * 5, [1, -nan, 3, nan, inf], [-inf] * 5, [inf, 0, inf, 0, 1], [0, 1, 2, 3, 4]]
    with tilekit.sanitize():
        ids, weights = topk_gating(np.array(rows, bfloat16), 3)
    assert ids.tolist() == [[0, 1, 2], [1, 3, 4], [0, 1, 2], [0, 2, 4], [4, 3, 2]]
    assert np.isnan(weights[:4]).all() and np.isfinite(weights[4]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", np.zeros((2, 1024), np.float32)),
        ("logits", np.zeros((2, 0), np.float32)),
        ("logits", np.zeros((2, 4))),
        ("logits", np.zeros(4, np.float32)),
        ("logits", ArraySpec((2**22, 512), np.float32)),
        ("top_k", 0),
        ("top_k", 5),
        ("top_k", 2.0),
        ("scoring", "tanh"),
        ("renormalize", "yes"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(TilekitError, match=f"`{name}`"):
        topk_gating(**{"logits": np.zeros((2, 4), np.float32), "top_k": 2, name: value})


@on_both
def test_one_warmup_serves_every_token_count(device):
    logits = torch.randn(70, 37, device=device)
    assert len(warmup_topk_gating(logits[:0], 3, scoring="sigmoid", backward=True)) == 2
    with tilekit.frozen():
        for tokens in (1, 16, 69):
            check(logits[1 : 1 + tokens], 3, "sigmoid", False)
