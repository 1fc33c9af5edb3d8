"""The options on NumPy arrays, their errors, and their warm-up."""

import json

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from moe_problems import DEVICES, GPT_OSS, Problem, assert_same_bits

import tilekit
from tilekit import ArraySpec, TilekitError
from tilekit.core.backend import LARGEST_GRID, LARGEST_GRID_SIDE
from tilekit.moe import (
    Activation,
    MoeInputMode,
    MoeRouting,
    expert_layer,
    warmup_routed_grouped_matmul,
    warmup_token_counts,
    warmup_topk_gating,
)
from tilekit.moe.plans import passes
from tilekit.moe.plans.call import LAYER, Call, Operands
from tilekit.moe.routing import routes_of
from tilekit.ops import usage
from tilekit.ops.plan import Machine

on_both = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.usefixtures("tilekit_backend")
def test_numpy_arrays_take_the_same_options():
    problem = Problem.random("cpu", activation=GPT_OSS, biased=True, transposed=True)
    problem.arrays["down_bias"] = problem.arrays["down_bias"].float()
    arrays = {name: tilekit.to_host(array) for name, array in problem.arrays.items()}
    for name in ("gate_up_weights", "down_weights"):
        arrays[name] = np.ascontiguousarray(arrays[name].swapaxes(1, 2)).swapaxes(1, 2)
    out = problem.call(problem.ids.numpy(), arrays)
    assert out.dtype == bfloat16
    problem.check({"out": torch.from_numpy(out.astype(np.float32))})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", "gelu_tanh"),
        ("input", np.zeros((4, 8), np.float16)),
        ("down_weights", np.zeros((3, 8, 5), np.float16)),
        ("gate_up_weights", np.zeros((3, 10, 8), np.float32)),
        ("gate_up_weights", np.zeros((3, 8, 10), bfloat16)),
        ("gate_up_weights", np.zeros((10, 3, 8), bfloat16).swapaxes(0, 1)),
        ("gate_up_bias", np.zeros((3, 5), bfloat16)),
        ("down_bias", np.zeros(8, bfloat16)),
        ("down_bias", np.zeros((3, 8), np.float16)),
        ("route_weights", np.zeros((4, 2), np.float16)),
        ("out", np.zeros((4, 8), np.float16)),
    ],
)
def test_bad_arguments_of_the_layer_are_named(name, value):
    arguments = {
        "input": np.zeros((4, 8), bfloat16),
        "gate_up_weights": np.zeros((3, 10, 8), bfloat16),
        "down_weights": np.zeros((3, 8, 5), bfloat16),
        "routing": MoeRouting(np.zeros((4, 2), np.int32), 3),
        "route_weights": np.zeros((4, 2), np.float32),
    }
    with pytest.raises(TilekitError, match=f"Argument `{name}`"):
        expert_layer(**arguments | {name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"function": "gelu"},
        {"gated": 0},
        {"limit": 0},
        {"limit": float("inf")},
        {"alpha": float("nan")},
        {"offset": "1"},
        {"alpha": 2, "function": "relu2"},
        {"limit": 7, "gated": False},
        {"interleaved": True, "gated": False},
    ],
)
def test_bad_activations_are_named(options):
    with pytest.raises(TilekitError, match=f"`{next(iter(options))}`"):
        Activation(**options)


@settings(max_examples=60)
@given(
    st.sampled_from([1, 8, 1023]),
    st.integers(1, 10),
    st.tuples(*[st.sampled_from([1, 33, 2048, 7168, 2**15])] * 2),
    st.sampled_from([Activation(), GPT_OSS]),
    st.integers(0, 1),
)
def test_a_training_step_at_the_i32_limit_can_be_launched(
    experts, top_k, sizes, activation, excess
):
    """Up to the limit every grid and argument is valid. One token more is refused."""
    (hidden, inner), padding = sizes, (experts + 1) * 127
    assume(hidden * inner < 2**30)
    limit = min((2**31 - 1) // max(sizes), 2**31 - 1 - padding) // top_k
    assume(max(sizes) > 1 or not excess)
    tokens = limit + excess
    shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, 2 * inner), (tokens, top_k)
    shapes += (experts, hidden, inner), (experts, hidden), (tokens * top_k, 2 * inner)
    *operands, kept = (ArraySpec(shape, bfloat16) for shape in shapes)
    routes = routes_of(MoeRouting(ArraySpec((tokens, top_k), np.int32), experts))
    call = Call(LAYER, Operands(*operands), routes, True, activation)
    if excess:
        with pytest.raises(TilekitError, match="past the i32 limit"):
            passes.check_forward(call, for_training=True)
        return
    backward = passes.check_backward(call, operands[0], kept, [True] * 6)
    for request in (passes.check_forward(call, for_training=True), backward):
        work = request.operation.plan(tokens, Machine.of("sm_90"))
        assert len(work.without_storage()) == len(work.steps)
        for x, *sides in (launch.grid for launch in work.without_storage()):
            assert 0 < x <= LARGEST_GRID and 0 < min(sides) <= max(sides) <= LARGEST_GRID_SIDE


def warm_layer(problem, max_tokens, **options):
    given = problem.arrays | options.pop("arrays", {})
    return warmup_token_counts(
        max_tokens,
        2,
        given["gate_up_weights"],
        down_weights=given["down_weights"],
        activation=problem.activation,
        bias=given.get("gate_up_bias"),
        down_bias=given.get("down_bias"),
        ids_dtype=torch.int64,
        route_weights_dtype=problem.route_dtype,
        **options,
    )


@on_both
def test_a_warm_layer_needs_no_compile_for_any_gradient(device):
    options = {"activation": GPT_OSS, "biased": True, "transposed": True, "inner": 8}
    options |= {"dtype": torch.float16, "route_dtype": torch.float16}
    warm_layer(Problem.random(device, **options), 16, backward=True)
    with tilekit.frozen():
        for tokens in (1, 16):
            problem = Problem.random(device, tokens, **options)
            problem.call(problem.ids, problem.arrays)
            problem.check(problem.solve())
        for name in problem.arrays:
            problem.check(problem.solve([name]))
            problem.check(problem.solve([name, "route_weights"]))


@on_both
def test_a_warm_matmul_needs_no_compile_for_any_gradient(device):
    problem = Problem.random(device, 5, mode=MoeInputMode.TOKEN_ROWS, biased=True, inner=8)
    arguments = {"routing": MoeRouting(problem.ids, 4), "input_mode": problem.mode}
    warmup_routed_grouped_matmul(**arguments, **problem.arrays, backward=True)
    with tilekit.frozen():
        for wanted in (None, *([name] for name in problem.arrays)):
            problem.check(problem.solve(wanted))


@on_both
def test_a_server_that_left_autograd_on_still_serves_when_frozen(device):
    problem = Problem.random(device, 5, inner=16)
    warm_layer(problem, 5)
    with tilekit.frozen():
        out = problem.call(problem.ids, leaves := problem.leaves(["input"]))
    out.backward(problem.upstream)
    assert_same_bits({"out": out, "input": leaves["input"].grad}, problem.solve(["input"]))


def test_weights_that_want_gradients_warm_the_forward_pass_that_they_get():
    problem = Problem.random("cpu", 5, inner=48)
    warm_layer(problem, 5, arrays=(leaves := problem.leaves()))
    compiles = tilekit.counters().compiles
    assert problem.call(problem.ids, leaves).requires_grad
    assert tilekit.counters().compiles == compiles


def test_a_layers_options_need_a_layer():
    weights = ArraySpec((2, 8, 8), bfloat16)
    for name, value in (("activation", GPT_OSS), ("down_bias", ArraySpec((2, 8), bfloat16))):
        with pytest.raises(TilekitError, match=f"`{name}` belongs to a layer"):
            warmup_token_counts(1, 1, weights, **{name: value})


def test_gating_and_the_backward_pass_are_stored_as_they_were_recorded(recorded):
    Problem.random("cpu", 3, activation=GPT_OSS, biased=True, transposed=True).solve()
    Problem.random("cpu", mode=MoeInputMode.TOKEN_ROWS, biased=True).solve()
    warmup_topk_gating(ArraySpec((1, 37), np.float32), 3, scoring="sigmoid", backward=True)
    added = {"gating", "gating_backward", "training_layer", "layer_backward", "matmul_backward"}
    assert {operation.name for operation in recorded} >= {f"moe.{name}" for name in added}
    for operation, tokens in recorded.items():
        row = json.loads(json.dumps(usage.encode(operation, tokens)))
        assert usage.decode(row) == (operation, sorted(tokens, key=min))
