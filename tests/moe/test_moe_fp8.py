from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn
from moe_problems import ACTIVATIONS, DEVICES, Fp8Problem, assert_same_bits, error

import moe_oracle as oracle
import tilekit
from moe_oracle import normal
from tilekit import ArraySpec, TilekitError
from tilekit.moe import (
    Fp8Weights,
    MoeInputMode,
    MoeRouting,
    expert_layer,
    routed_grouped_matmul,
    warmup_routed_grouped_matmul,
    warmup_token_counts,
)
from tilekit.moe.formats import checked, fp8
from tilekit.moe.kernels.scheduling import leaves_inactive
from tilekit.ops.plan import Machine
from tilekit.testing.strategies import moe_routings

TOKEN_ROWS = MoeInputMode.TOKEN_ROWS
GRANULARITIES = ["block", "channel", "expert"]
both = pytest.mark.usefixtures("tilekit_backend")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_weights(rng, experts, n, k, per="block"):
    """Neighbouring scales differ by up to 16 times, so a wrong one shows."""
    shape = {"block": (-(-n // 128), -(-k // 128)), "channel": (n,), "expert": ()}[per]
    scales = 2 ** rng.uniform(-2, 2, (experts, *shape)) * k**-0.5
    return Fp8Weights(normal(rng, experts, n, k).astype(float8_e4m3fn), scales.astype(np.float32))


def relative_error(result, exact):
    return np.linalg.norm(result.astype(float) - exact) / max(np.linalg.norm(exact), 1e-30)


@both
@pytest.mark.parametrize("per", GRANULARITIES)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_quantiser_rounds_each_weight_once(rng, per, transposed):
    weights = normal(rng, 3, 130, 200) * (2.0 ** rng.integers(-6, 6, (3, 130, 1))).astype(bfloat16)
    weights[1] = 0
    with tilekit.sanitize():
        result = Fp8Weights.quantize(weights.mT.copy().mT if transposed else weights, per)
    padded = np.pad(abs(weights.astype(np.float32)), ((0, 0), (0, 126), (0, 56)))
    largest = {
        "block": padded.reshape(3, 2, 128, 2, 128).max((2, 4)),
        "channel": padded[:, :130].max(2),
        "expert": padded.max((1, 2)),
    }[per]
    assert np.array_equal(result.scales, np.maximum(largest / 448, 2.0**-126))
    ones = Fp8Weights(np.ones(weights.shape, float8_e4m3fn), result.scales)
    due = weights.astype(np.float32) / oracle.dequantised(ones).astype(np.float32)
    assert result.values.tobytes() == due.astype(float8_e4m3fn).tobytes()


def check_matmul(ids, experts, n, k, per, mode, weighted):
    rng, (tokens, top_k) = np.random.default_rng(0), ids.shape
    x = normal(rng, tokens if mode is TOKEN_ROWS else ids.size, k)
    weights = random_weights(rng, experts, n, k, per)
    scales = rng.random(ids.shape, np.float32) if weighted else None
    result = routed_grouped_matmul(x, weights, MoeRouting(ids, experts), mode, scales)
    rows = x if k % 16 else oracle.through_fp8(x)
    rows = rows.repeat(top_k, 0) if mode is TOKEN_ROWS else rows
    exact = oracle.matmul(rows, oracle.dequantised(weights), ids, scales)
    # The result is rounded to bfloat16, and so are widened weights.
    assert result.dtype == bfloat16 and relative_error(result, exact) <= 2 * 2**-8
    return result


@settings(max_examples=30)
@given(
    moe_routings(max_tokens=200),
    st.sampled_from([(1, 16), (33, 17), (64, 64), (130, 400), (136, 200), (256, 256)]),
    st.sampled_from(GRANULARITIES),
    st.sampled_from(list(MoeInputMode)),
    st.booleans(),
)
@pytest.mark.exhaustive
def test_any_routing_matches_the_oracle_and_the_other_backend(routing, sizes, per, mode, weighted):
    arguments = *routing, *sizes, per, mode, weighted
    with tilekit.sanitize():
        check_matmul(*arguments)
    with tilekit.exact_mma("sm_90"):
        on_cpu = check_matmul(*arguments)
    if gpu := tilekit.gpu_status():
        with tilekit.backend("cuda"):
            on_gpu = check_matmul(*arguments)
        assert gpu.architecture != "sm_90" or on_gpu.tobytes() == on_cpu.tobytes()


@both
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "inner", "per"),
    [
        (1, 8, 384, 136, "block"),
        (2, 16, 256, 128, "channel"),
        (1, 3, 64, 48, "expert"),
        (20, 8, 256, 256, "block"),
        (20, 8, 272, 144, "block"),
        (37, 5, 33, 17, "block"),
        (40, 5, 128, 192, "channel"),
        (70, 4, 256, 192, "block"),
        (200, 3, 256, 128, "block"),
        (200, 3, 144, 80, "expert"),
    ],
)
def test_the_layer_is_no_further_off_than_rounding_both_inputs(
    rng, tokens, experts, hidden, inner, per
):
    """That is what vLLM does. Some channels are outliers, as they are in real models."""
    ids, scales = rng.integers(-1, experts, (tokens, 3)), rng.random((tokens, 3), np.float32)
    x = normal(rng, tokens, hidden) * np.where(np.arange(hidden) % 100, 1, 20).astype(bfloat16)
    shapes = (2 * inner, hidden), (hidden, inner)
    stacks = [random_weights(rng, experts, *shape, per) for shape in shapes]
    with tilekit.sanitize():
        result = expert_layer(x, *stacks, MoeRouting(ids, experts), scales)
    gate_up, down = map(oracle.dequantised, stacks)
    exact = oracle.layer(x, gate_up, down, ids, scales)
    rounded = oracle.layer(x, gate_up, down, ids, scales, oracle.through_fp8)
    # Rounding to bfloat16 first moves a few values across a boundary of FP8.
    assert relative_error(result, exact) <= 1.05 * relative_error(rounded, exact)
    if tokens < 3:
        oracle.assert_layer_close(result, exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 21, 230])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.exhaustive
def test_every_activation_with_biases(device, tokens, activation):
    options = {"activation": ACTIVATIONS[activation], "biased": True, "hidden": 144, "inner": 160}
    problem = Fp8Problem.random(device, tokens, **options)
    problem.check({"out": problem.call(problem.ids, problem.arrays)})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("per", GRANULARITIES)
@pytest.mark.parametrize(
    "options",
    [
        {"biased": True, "dtype": torch.float16},
        {"transposed": True, "activation": ACTIVATIONS["gpt_oss"]},
        {"transposed": True},
        {"mode": TOKEN_ROWS, "biased": True},
        {"tokens": 1},
    ],
    ids=["fp16", "pairs", "halves", "matmul", "vectors"],
)
@pytest.mark.exhaustive
def test_gradients_pass_through_frozen_weights(device, per, options):
    problem = Fp8Problem.random(device, per=per, hidden=144, inner=160, **options)
    solution = problem.check(problem.solve())
    assert {"input", "route_weights"} <= solution.keys()
    assert torch.equal(problem.call(problem.ids, problem.arrays), solution["out"])


@pytest.mark.parametrize("device", DEVICES)
def test_under_torch_compile(device):
    problem = Fp8Problem.random(device, hidden=32, inner=48)
    compiled = torch.compile(problem.call, fullgraph=True, backend="aot_eager")
    assert_same_bits(problem.solve(call=compiled), problem.solve())


@pytest.mark.parametrize("inactive", [0, 1, 300, 420])
def test_a_very_short_gemm_leaves_out_inactive_blocks_in_eager_and_compiled_calls(device, inactive):
    """An op's tables are longer than the others, and the blocks are counted at their end."""
    problem = Fp8Problem.random(device, 210, 2, 2, hidden=272, inner=128, biased=True)
    problem.ids.remainder_(2).view(-1)[:inactive] = -1
    last = problem.plan(Machine.of("sm_90")).gemms[-1]
    assert leaves_inactive(last.config, last.tiles, None)
    with tilekit.sanitize() if device == "cpu" else nullcontext():
        out = problem.call(problem.ids, problem.arrays)
    assert not problem.check({"out": out})["out"][: inactive // 2].any()
    compiled = torch.compile(problem.call, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(problem.ids, problem.arrays), out)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (50, {"inner": 64, "biased": True}),
        (190, {"inner": 128}),
        pytest.param(600, {"mode": MoeInputMode.TOKEN_ROWS}, marks=pytest.mark.exhaustive),
    ],
    ids=["one chunk", "full blocks", "a matmul"],
)
def test_skipping_the_inputs_padding_changes_no_bit(replan, device, tokens, options):
    """Blocks of 64 and of 128 slots, some of them nearly empty."""
    problem = Fp8Problem.random(device, tokens, 2, 3, hidden=400, **options)

    def solved():
        stack = next(iter(problem.stacks.values()))
        with tilekit.sanitize() if device == "cpu" else torch.no_grad():
            return checked("", stack)[0].format.skips_padding, problem.call(
                problem.ids, problem.arrays
            )

    skipped, out = solved()
    replan(fp8, "_MOST_NARROW_ROWS", 0)
    skipped_again, due = solved()
    assert skipped and not skipped_again
    assert torch.equal(problem.check({"out": out})["out"], due)


def test_skipped_padding_is_never_used(python):
    """Only under `tilekit run` does the sanitizer know which workspaces nobody has written."""
    script = """
        import torch
        from tilekit.moe import Fp8Weights, MoeRouting, expert_layer

        stacks = (Fp8Weights.quantize(torch.ones(3, *s).half()) for s in ((128, 256), (256, 64)))
        routing, x = MoeRouting(torch.arange(140).reshape(70, 2) % 3, 3), torch.ones(70, 256) / 256
        print(expert_layer(x.half(), *stacks, routing, torch.ones(70, 2)).unique().round().item())
    """
    result = python("-m", "tilekit", "run", "--sanitize", "script.py", script=script)
    assert result.stdout.split() == ["94.0"]  # 2 routes, 64 columns and silu(1)


def test_only_one_stack_need_be_fp8():
    problem = Fp8Problem.random("cpu", hidden=32, inner=48, dtype=torch.float16)
    for name in list(problem.stacks):
        arrays = problem.arrays | {name: problem.stacks[name]}
        out = expert_layer(routing=MoeRouting(problem.ids, problem.experts), **arrays)
        assert out.dtype == torch.float16 and error(out, problem.exact()["out"]) < 0.05


@both
@pytest.mark.parametrize("tokens", [2, 9, 200])
def test_a_token_of_nans_or_of_huge_values_touches_no_other(rng, tokens):
    stacks = random_weights(rng, 8, 64, 32), random_weights(rng, 8, 32, 32)
    x, routing = normal(rng, tokens, 32), MoeRouting(rng.integers(0, 2, (tokens, 2)), 8)
    args = *stacks, routing, np.ones((tokens, 2), np.float32)
    before = expert_layer(x, *args)
    for value in (np.nan, np.inf, 1e12, 0):
        x[0, value != 0 :] = value
        after = expert_layer(x, *args)
        assert after[1:].tobytes() == before[1:].tobytes()
        assert np.isfinite(after[0].astype(float)).all() == np.isfinite(value)
    assert not after[0].any()


VALUES = np.zeros((3, 130, 16), float8_e4m3fn)


@pytest.mark.parametrize(
    ("name", "values", "scales"),
    [
        ("values", VALUES.astype(bfloat16), np.ones(3, np.float32)),
        ("values", VALUES[0], np.ones(3, np.float32)),
        ("scales", VALUES, np.ones(3)),
        ("scales", VALUES, np.ones((3, 1, 2), np.float32)),
        ("scales", VALUES, np.ones((3, 130, 2), np.float32)),
        ("scales", VALUES, np.ones((3, 16), np.float32)),
        ("scales", VALUES, np.ones((130, 3), np.float32).T),
        ("scales", VALUES, np.float32(1)),
        ("scales", VALUES, None),
    ],
)
def test_bad_values_and_scales_are_named(name, values, scales):
    with pytest.raises(TilekitError, match=f"Argument `{name}`"):
        Fp8Weights(values, scales)


def test_other_mistakes_are_named():
    x, routing = np.zeros((1, 16), bfloat16), MoeRouting(np.zeros((1, 1), np.int32), 3)
    weights = Fp8Weights(VALUES, np.ones(3, np.float32))
    with pytest.raises(TilekitError, match=r"`expert_weights`.*Fp8Weights\(values, scales\)"):
        routed_grouped_matmul(x, VALUES, routing, TOKEN_ROWS)
    with pytest.raises(TilekitError, match="`input` has dtype float8"):
        routed_grouped_matmul(x.astype(float8_e4m3fn), weights, routing, TOKEN_ROWS)
    with pytest.raises(TilekitError, match="`per`"):
        Fp8Weights.quantize(VALUES.astype(bfloat16), "row")
    with pytest.raises(TilekitError, match="`weights` has dtype float32"):
        Fp8Weights.quantize(VALUES.astype(np.float32))
    for call in (routed_grouped_matmul, warmup_routed_grouped_matmul):
        with (
            tilekit.backend("reference", target="sm_80"),
            pytest.raises(TilekitError, match="`expert_weights` needs FP8.*sm_80"),
        ):
            call(x, weights, routing, TOKEN_ROWS)


@pytest.mark.parametrize("part", ["values", "scales"])
def test_the_weights_gradient_is_refused(part):
    problem = Fp8Problem.random("cpu")
    getattr(problem.stacks["down_weights"], part).requires_grad_()
    with pytest.raises(TilekitError, match=f"`down_weights.{part}` requires a gradient"):
        problem.call(problem.ids, problem.arrays)
    with torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    problem.check({"out": out})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.exhaustive
def test_every_token_count_is_warm_with_its_gradients(device):
    def spec(stack):
        return Fp8Weights(*(ArraySpec(a.shape, a.dtype) for a in (stack.values, stack.scales)))

    options = {"experts": 8, "hidden": 48, "inner": 16, "dtype": torch.float16}
    gate_up, down = map(spec, Fp8Problem.random(device, **options).stacks.values())
    with tilekit.backend("cuda" if device == "cuda" else "reference"):
        dtypes = {"input_dtype": torch.float16, "ids_dtype": torch.int64}
        warmup_token_counts(600, 2, gate_up, down_weights=down, backward=True, **dtypes)
    for tokens in (1, 2, 3, 17, 33, 64, 65, 100, 193, 400, 599):
        problem = Fp8Problem.random(device, tokens, **options)
        with tilekit.frozen():
            problem.call(problem.ids, problem.arrays), problem.solve()
