import importlib
from contextlib import nullcontext
from types import SimpleNamespace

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
        ("bias", np.zeros(3, np.float32)),
        ("bias", np.zeros(4, np.int32)),
        ("groups", 3),
        ("top_groups", 2),
        ("scale", float("nan")),
        ("scale", np.ones(1)),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(TilekitError, match=f"`{name}`"):
        topk_gating(**{"logits": np.zeros((2, 4), np.float32), "top_k": 2, name: value})


def test_top_k_must_fit_the_groups_that_are_kept():
    with pytest.raises(TilekitError, match="`top_k` is 2.*`top_groups` groups"):
        topk_gating(np.zeros((2, 4), np.float32), 2, groups=4)


@on_both
def test_one_warmup_serves_every_token_count(device):
    logits = torch.randn(70, 37, device=device)
    assert len(warmup_topk_gating(logits[:0], 3, scoring="sigmoid", backward=True)) == 2
    with tilekit.frozen():
        for tokens in (1, 16, 69):
            check(logits[1 : 1 + tokens], 3, "sigmoid", False)


def tensor(values, device, dtype=torch.float32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=device)


@on_both
@pytest.mark.parametrize(
    ("logits", "bias", "groups", "due"),
    [
        ([0, 0, 0, 0], [-3, -3, -1, -2], (2, 1), [2, 3]),
        ([3, -3, 1, 1], [0] * 4, (2, 1), [2, 3]),
        ([3, -3, 1, 1], None, (2, 1), [0, 1]),
        ([0, 0], [8.0, 8.01], (1, 1), [1]),
        ([-9, -9, -9, 2, 2, -np.inf], [0] * 6, (2, 1), [3, 4, 5]),
        ([-200, -201, 5, 5], [10, 9, 0, 0], (1, 1), [0, 1]),
        ([0] * 8, [0] * 8, (4, 2), [0, 1, 2]),
        ([0, 5, np.nan, -5], [0] * 4, (4, 2), [2, 1]),
    ],
)
def test_choices_that_were_worked_out(device, logits, bias, groups, due):
    rows = tensor([logits] * 70, device, torch.bfloat16).requires_grad_()
    options = {"bias": tensor(bias, device), "groups": groups[0], "top_groups": groups[1]}
    ids, weights = topk_gating(rows, len(due), scoring="sigmoid", renormalize=True, **options)
    assert ids.tolist() == [due] * 70
    weights[:, 0].sum().backward()
    assert np.isnan(logits).any() or (weights.isfinite().all() and rows.grad.isfinite().all())
    assert -np.inf not in logits or not weights[:, -1].any()


@on_both
def test_the_bias_steers_only_the_choice(device):
    def gate(logits, bias):
        return topk_gating(logits, 2, scoring="sigmoid", renormalize=True, bias=bias, scale=2.5)

    torch.compiler.reset()
    for run in (gate, torch.compile(gate, backend="aot_eager", fullgraph=True)):
        logits, bias = (tensor(x, device).requires_grad_() for x in ([[0, 1, 2, 3]], [10, 5, 0, 0]))
        ids, weights = run(logits, bias)
        weights[0, 0].backward()
        assert ids.tolist() == [[0, 1]] and bias.grad is None
        assert weights[0].tolist() == pytest.approx([1.0153863, 1.4846137])
        assert logits.grad[0].tolist() == pytest.approx([0.3014913, -0.1621670, 0, 0], rel=1e-5)


@pytest.mark.exhaustive
@on_both
@settings(max_examples=12)
@given(
    st.sampled_from(["softmax", "sigmoid", "sqrtsoftplus"]),
    st.sampled_from([(1, 1, 50), (3, 2, 5), (8, 4, 32), (33, 5, 31), (5, 4, 1)]),
    st.booleans(),
    st.booleans(),
)
def test_groups_against_their_definition(device, scoring, sizes, biased, renormalize):
    torch.manual_seed(0)
    groups, kept, size = sizes
    logits = (torch.randn(19, groups * size, device=device) * 3).requires_grad_()
    logits.data[0] -= 120 * (scoring != "sigmoid")
    bias = torch.randn(groups * size, device=device) / 8 if biased else None
    options = {"bias": bias, "groups": groups, "top_groups": kept, "renormalize": renormalize}
    with nullcontext() if logits.is_cuda else tilekit.sanitize():
        ids, weights = topk_gating(logits, 3, scoring=scoring, scale=1.5, **options)
        weights.backward(upstream := torch.randn_like(weights))
    exact = logits.detach().double().requires_grad_()
    scores = {
        "softmax": exact.softmax(1),
        "sigmoid": exact.sigmoid(),
        "sqrtsoftplus": torch.nn.functional.softplus(exact, threshold=99).sqrt(),
    }[scoring]
    ranked = (scores + bias if biased else scores).unflatten(1, (groups, size))
    best = ranked.topk(min(size, 1 + biased)).values.sum(2).topk(kept).indices
    dropped = torch.ones(19, groups, dtype=torch.bool, device=device).scatter(1, best, False)
    due_ids = ranked.masked_fill(dropped[..., None], -np.inf).flatten(1).topk(3).indices
    due = scores.gather(1, due_ids)
    (due := 1.5 * (due / due.sum(1, keepdim=True) if renormalize else due)).backward(upstream)
    torch.testing.assert_close(ids, due_ids.int())
    torch.testing.assert_close(weights, due.float(), rtol=2e-5, atol=1e-30)
    torch.testing.assert_close(logits.grad.double(), exact.grad, rtol=2e-5, atol=2e-6)


@on_both
@pytest.mark.parametrize(
    ("family", "router", "scoring"),
    [
        ("deepseek_v2", "DeepseekV2TopkRouter", "softmax"),
        ("deepseek_v3", "DeepseekV3TopkRouter", "sigmoid"),
        ("deepseek_v4", "DeepseekV4TopKRouter", "sqrtsoftplus"),
        ("glm4_moe", "Glm4MoeTopkRouter", "sigmoid"),
        ("kimi_linear", "KimiLinearTopkRouter", "sigmoid"),
        ("minimax_m2", "MiniMaxM2TopKRouter", "sigmoid"),
    ],
)
def test_the_routers_of_transformers(device, family, router, scoring):
    torch.manual_seed(0)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = SimpleNamespace(
        hidden_size=8, num_experts_per_tok=6, routed_scaling_factor=2.5, n_group=8, topk_group=3,
        norm_topk_prob=True, topk_method="group_limited_greedy", scoring_func=scoring,
        num_experts=48, num_local_experts=48, n_routed_experts=48,
    )  # fmt: skip
    theirs, bias = getattr(module, router)(config).to(device), torch.randn(48, device=device) / 8
    theirs.weight.data.normal_()
    theirs.e_score_correction_bias, x = bias, torch.randn(40, 8, device=device)
    logits, due, due_ids = theirs(x, bias) if family == "minimax_m2" else theirs(x)
    ids, weights = topk_gating(
        logits,
        6,
        scoring=scoring,
        renormalize=family != "deepseek_v2",
        bias=None if family == "deepseek_v2" else bias,
        groups=getattr(theirs, "num_group", 1),
        top_groups=getattr(theirs, "topk_group", 1),
        scale=getattr(theirs, "routed_scaling_factor", 1),
    )
    ours, due = (
        torch.zeros_like(logits).scatter(1, i.long(), w)
        for i, w in ((ids, weights), (due_ids, due))
    )
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(ours, due)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, upstream)[0] for y in (ours, due)))
