"""grouped_matmul, for rows that are sorted already."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from moe_problems import FOUR_BIT, dequantised, error

import tilekit
from tilekit import ArraySpec, TilekitError
from tilekit.moe import Fp8Weights, grouped_matmul, warmup_grouped_matmul


def problem(count, ends, device, n=40, k=24, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (count, k), (len(ends), n, k), (count, n)
    rows, weights, upstream = (torch.randn(shape).to(device, dtype) for shape in shapes)
    return rows, weights, torch.tensor(ends, dtype=torch.int32, device=device), upstream


def by_definition(rows, weights, ends):
    edges = np.maximum.accumulate(np.clip([0, *ends.tolist()], 0, len(rows)))
    parts = [rows[a:b] @ own.T for a, b, own in zip(edges, edges[1:], weights, strict=False)]
    return torch.cat([*parts, rows.new_zeros(len(rows) - edges[-1], weights.shape[1])])


def solve(function, rows, weights, ends, upstream, wanted=(True, True)):
    leaves = [
        x.detach().requires_grad_(w) if w else x
        for x, w in zip((rows, weights), wanted, strict=True)
    ]
    out = function(*leaves, ends)
    asked = [leaf for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
    return out, *torch.autograd.grad(out, asked, upstream.to(out.dtype))


def check(rows, weights, ends, upstream, function=grouped_matmul, wanted=(True, True)):
    with nullcontext() if rows.is_cuda else tilekit.sanitize():
        ours = solve(function, rows, weights, ends, upstream, wanted)
    exact = solve(by_definition, rows.double(), weights.double(), ends, upstream, wanted)
    for own, due in zip(ours, exact, strict=True):
        slack = 1e-5 * float(due.detach().abs().max()) if due.numel() else 0
        torch.testing.assert_close(own.double(), due, rtol=torch.finfo(own.dtype).eps, atol=slack)


@pytest.mark.parametrize(
    ("count", "ends"),
    [
        (0, [0, 0]),
        (1, [0, 1, 1]),
        (50, [0, 17, 17, 40]),
        (100, [0, 0, 0]),
        (130, [1, 66, 130]),
        (700, [129, 129, 385, 641]),
        (6200, [100, 6190]),
        (300, [200, 100, -5, 2**31 - 1, 7]),
    ],
)
def test_groups_of_every_size_and_ends_that_make_no_sense(device, count, ends):
    check(*problem(count, ends, device))


@pytest.mark.exhaustive
@settings(max_examples=6)
@given(st.integers(1, 400), st.lists(st.integers(-9, 420), min_size=1, max_size=9), st.booleans())
def test_any_ends_with_ragged_or_transposed_weights(device, count, ends, is_ragged):
    sizes = {"n": 33, "k": 17} if is_ragged else {"n": 264, "k": 72}
    rows, weights, *rest = problem(count, ends, device, dtype=torch.float16, **sizes)
    check(rows, weights.mT.contiguous().mT, *rest)


@pytest.mark.parametrize("ends", [[0, 0], [128, 300], [1, 299], [5, 40]])
def test_full_blocks_give_zeros_for_none_some_or_all_of_their_rows(device, ends):
    """The results have a whole tile of zeros across, and part of another."""
    check(*problem(300, ends, device, n=264, k=40))


def test_1023_experts_and_each_gradient_alone(device):
    arguments = problem(40, [0] * 1021 + [3, 39], device, 8, 8)
    check(*arguments, wanted=(True, False))
    check(*arguments, wanted=(False, True))


@pytest.mark.parametrize("count", [30, 400])
def test_a_nan_stays_in_its_group_and_rows_past_the_end_are_never_used(device, count):
    rows, weights, ends, upstream = problem(count, [count // 3, count // 2], device)
    clean = solve(grouped_matmul, rows, weights, ends, upstream)
    rows[count // 3 :], upstream[count // 3 :] = torch.nan, torch.nan
    *by_row, of_weights = solve(grouped_matmul, rows, weights, ends, upstream)
    for own, due in zip(by_row, clean, strict=False):
        assert torch.equal(own[: count // 3], due[: count // 3]) and not own[count // 2 :].any()
    assert torch.equal(of_weights[0], clean[2][0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4", "nvfp4"])
@pytest.mark.parametrize("count", [20, 300])
def test_every_format(device, format, count):
    rows, weights, ends, upstream = problem(count, [3, 3, count - 2], device, 128, 256)
    stack = Fp8Weights.quantize(weights) if format == "fp8" else FOUR_BIT[format](weights)
    plain = weights.double() if format == "fp8" else dequantised(stack).to(device)
    ours = solve(grouped_matmul, rows, stack, ends, upstream, (True, False))
    exact = solve(by_definition, rows.double(), plain, ends, upstream, (True, False))
    bound = 2 * 2**-5 if format == "fp8" else 2**-8
    assert all(error(*pair) < bound for pair in zip(ours, exact, strict=True))
    assert not ours[0][-2:].any()


def test_compiled_it_takes_new_row_counts(device):
    torch.compiler.reset()
    compiled = torch.compile(grouped_matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    check(*problem(50, [9, 20, 44], device), function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*problem(290, [130, 130, 280], device), function=compiled)
    rows, weights, ends, upstream = problem(9, [4, 9], device, 16, 32)
    arguments = rows, FOUR_BIT["nvfp4"](weights), ends, upstream, (True, False)
    assert all(map(torch.equal, solve(compiled, *arguments), solve(grouped_matmul, *arguments)))
    assert grouped_matmul(rows.to("meta"), weights.to("meta"), ends.to("meta")).shape == (9, 16)


def test_one_warmup_serves_every_row_count(device):
    rows, weights, ends, upstream = problem(200, [3, 90], device, 16, 48)
    warmup_grouped_matmul(200, weights, backward=True)
    with tilekit.frozen():
        for count in (1, 16, 17, 41, 97, 200):
            check(rows[:count], weights, ends, upstream[:count])


def test_a_new_row_count_takes_the_warm_path(recorder, device):
    rows, weights, ends, upstream = problem(500, [3, 90], device)
    for count in (301, 302):
        solve(grouped_matmul, rows[:count], weights, ends, upstream[:count])
    before = recorder.general_launches
    for count in (303, 310, 333):
        solve(grouped_matmul, rows[:count], weights, ends, upstream[:count])
    assert recorder.general_launches == before


@pytest.mark.gpu
def test_it_stands_in_for_torchs_in_a_graph():
    rows, weights, ends, _ = problem(512, [64, 64, 400, 512], "cuda", 128, 64)
    grouped_matmul(rows, weights, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_matmul(rows, weights, ends)
    ends[0] = 16
    graph.replay()
    assert error(out, torch._grouped_mm(rows, weights.mT, ends)) < 2**-9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows", np.zeros((4, 8), np.float16)),
        ("rows", np.zeros((4, 16), bfloat16)),
        ("rows", ArraySpec((2**27, 8), bfloat16)),
        ("ends", np.zeros(3, np.int32)),
        ("ends", np.zeros(2, np.float32)),
        ("ends", [1, 4]),
        ("weights", np.zeros((1024, 16, 8), bfloat16)),
    ],
)
def test_bad_arguments_are_named(name, value):
    good = {"rows": np.zeros((4, 8), bfloat16), "weights": np.zeros((2, 16, 8), bfloat16)}
    with pytest.raises(TilekitError, match=name):
        grouped_matmul(**good | {"ends": np.zeros(2, np.int32), name: value})
