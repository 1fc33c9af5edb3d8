"""The warm path of whole calls. `recorded_driver` says how its logic runs without a GPU."""

import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_problems import Problem, assert_same_bits

import recorded_driver
import tilekit
from tilekit import launching
from tilekit.core import modes
from tilekit.moe import Fp8Weights, MoeInputMode, MoeRouting, topk_gating
from tilekit.moe.activation import SWIGLU
from tilekit.moe.integrations import dispatch
from tilekit.moe.plans.call import Operands
from tilekit.ops import usage


@pytest.fixture
def general_calls(monkeypatch):
    calls, run = [], launching.run
    monkeypatch.setattr(launching, "run", lambda *args: calls.append(0) or run(*args))
    return calls


@pytest.fixture
def warm():
    problem = Problem.random("cuda", biased=True)
    return problem, problem.call(problem.ids, problem.arrays)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 21, 300])
@pytest.mark.parametrize("options", [{}, {"transposed": True}, {"mode": MoeInputMode.TOKEN_ROWS}])
def test_a_repeat_on_other_arrays_is_not_checked_again(tokens, options, general_calls):
    first, second = (Problem.random("cuda", tokens, biased=True, **options) for _ in range(2))
    second.ids = (second.ids + 1) % 5
    second.arrays["input"] = second.arrays["input"].flip(1)
    first.solve(), first.call(first.ids, first.arrays), general_calls.clear()
    solution = second.check(second.solve())
    assert torch.equal(second.call(second.ids, second.arrays), solution["out"])
    assert not general_calls
    with tilekit.backend("cuda"):
        assert_same_bits(second.solve(), solution)
    assert general_calls


@pytest.mark.gpu
def test_gating_repeats(general_calls):
    logits = torch.randn(2, 5, 12, device="cuda")
    topk_gating(logits[0].clone(), 1), general_calls.clear()
    ids, weights = topk_gating(logits[1].clone(), 1)
    assert torch.equal(ids[:, 0].long(), logits[1].argmax(1)) and not general_calls
    torch.testing.assert_close(weights[:, 0], logits[1].softmax(1).amax(1))
    with pytest.raises(tilekit.TilekitError, match="`top_k`"):
        topk_gating(logits[1].clone(), True)


@pytest.mark.gpu
def test_mistakes_are_still_refused(warm):
    problem, out = warm
    x = problem.arrays["input"]
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for wrong in (x.cpu(), x.half(), x.T.contiguous().T, x[:-1], freed, x._neg_view()):
        with pytest.raises(tilekit.TilekitError, match="`input`"):
            problem.call(problem.ids, problem.arrays | {"input": wrong})
    with pytest.raises(tilekit.TilekitError, match="`num_experts`"):
        MoeRouting(problem.ids, 4.0)
    problem.call(problem.ids, problem.arrays, out=out)
    with pytest.raises(tilekit.TilekitError, match="`out` overlaps `input`"):
        problem.call(problem.ids, problem.arrays, out=x)


@pytest.mark.gpu
def test_out_is_filled_and_marked_as_written(warm):
    problem, expected = warm
    for _ in range(2):
        version = (out := torch.zeros_like(expected))._version
        problem.call(problem.ids, problem.arrays, out=out)
        assert torch.equal(out, expected) and out._version > version


@pytest.mark.gpu
def test_a_repeat_follows_the_stream_and_the_backend(warm, general_calls, monkeypatch):
    problem, expected = warm
    side, x = torch.cuda.Stream(), torch.zeros_like(problem.arrays["input"])
    problem.call(problem.ids, problem.arrays, stream=side), general_calls.clear()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000), x.copy_(problem.arrays["input"])
        current = problem.call(problem.ids, problem.arrays | {"input": x})
    named = problem.call(problem.ids, problem.arrays | {"input": x}, stream=side)
    side.synchronize()
    assert torch.equal(current, expected) and torch.equal(named, expected) and not general_calls
    monkeypatch.setenv("TILEKIT_BACKEND", "reference")
    problem.check({"out": problem.call(problem.ids, problem.arrays)})
    assert general_calls


@pytest.mark.gpu
def test_threads_do_not_mix_their_launches(warm):
    problem, _ = warm

    def call(factor):
        arrays = problem.arrays | {"input": problem.arrays["input"] * factor}
        return torch.stack([problem.call(problem.ids, arrays) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, range(4)))
    assert all(map(torch.equal, together, map(call, range(4))))


@pytest.mark.gpu
def test_nothing_of_the_callers_is_kept():
    problem = Problem.random("cuda", tokens=13)
    out = problem.call(problem.ids, problem.arrays)
    arrays = [weakref.ref(array) for array in (out, problem.ids, *problem.arrays.values())]
    del problem, out
    gc.collect()
    assert not any(array() is not None for array in arrays)


@pytest.mark.gpu
def test_a_routing_does_not_follow_later_changes_of_its_ids():
    problem = Problem.random("cuda", tokens=1, experts=16)
    for _ in range(2):
        routing = MoeRouting(ids := problem.ids.clone(), problem.experts)
        ids.zero_()
        problem.check({"out": tilekit.moe.expert_layer(routing=routing, **problem.arrays)})


@pytest.mark.gpu
def test_compare_sees_every_repeat(python):
    script = """
        import torch
        from tilekit.moe import MoeRouting
        for _ in range(3):
            MoeRouting(torch.zeros(3, 2, dtype=torch.int32, device="cuda"), 4)
    """
    stderr = python("-m", "tilekit", "run", "--compare", "script.py", script=script).stderr
    assert "3 launch(es), 1 distinct: 1 agree" in stderr, stderr


def without_addresses(launches):
    """Each path allocates for itself."""
    return [
        launch._replace(
            parameters=[
                struct.unpack(format, data)
                for format, data in zip(
                    recorded_driver.formats_of(launch.key), launch.parameters, strict=True
                )
                if format != "Q"
            ]
        )
        for launch in launches
    ]


@pytest.mark.parametrize(
    "options", [{}, {"mode": MoeInputMode.TOKEN_ROWS}], ids=["layer", "matmul"]
)
def test_new_token_counts_give_the_general_paths_bits(recorder, device, options):
    recorder.interprets = True
    for counts in ((3, 4), (21, 23), (70, 75)):
        first, second = (Problem.random(device, n, biased=True, **options) for n in counts)
        first.solve()
        before = recorder.general_launches
        solution = second.check(second.solve())
        assert recorder.general_launches == before
        with modes.changed():
            assert_same_bits(second.solve(), solution)


@pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.exhaustive
def test_the_paths_agree_on_any_sequence_of_layers(recorder, device, is_fp8):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, device=device)

    stacks = [ones(8, 128, 64), ones(8, 64, 64)]
    if is_fp8:
        stacks = [Fp8Weights(own.to(torch.float8_e4m3fn), ones(8).float()) for own in stacks]

    def outcome(tokens, change, is_frozen):
        logits, x = ones(tokens, 8), ones(tokens, 64)
        out = {"out": ones(tokens, 64), "in place": x}.get(change)
        x = {"offset": ones(tokens * 64 + 1)[1:].view(-1, 64), "short": x[1:]}.get(change, x)
        if change == "freed":
            x.untyped_storage().resize_(0)
        try:
            with tilekit.frozen() if is_frozen else nullcontext():
                ids, scales = topk_gating(logits, 2)
                tilekit.moe.expert_layer(x, *stacks, MoeRouting(ids, 8), scales, out=out)
        except tilekit.TilekitError as error:
            recorder.take()
            return str(error)
        return without_addresses(recorder.take())

    counts = st.one_of(st.integers(0, 40), st.integers(0, 1000))
    changes = st.sampled_from([None] * 5 + ["freed", "out", "in place", "offset", "short"])

    @settings(max_examples=12 if device == "cpu" else 3)
    @given(st.lists(st.tuples(counts, changes, st.booleans()), min_size=8))
    def run(calls):
        for call in calls:
            for _ in range(2):
                warm = outcome(*call)
                with modes.changed():
                    assert outcome(*call) == warm

    run()


def test_every_token_count_takes_a_few_traces_and_reaches_the_manifest(stand_in, recorded):
    x, weights = torch.ones(2000, 72).bfloat16(), torch.ones(7, 24, 72).bfloat16()
    ids = torch.zeros(2000, 2, dtype=torch.int32)
    for tokens in range(1, 2001):
        routing = MoeRouting(ids[:tokens], 7)
        tilekit.moe.routed_grouped_matmul(x[:tokens], weights, routing, MoeInputMode.TOKEN_ROWS)
    assert stand_in.general_launches < 50
    for operation, spans in recorded.items():
        assert len(spans) < 50 and usage.encode(operation, spans)["tokens"] == [[1, 2000]]


def test_a_layer_that_routes_for_itself_gives_the_same_bits(recorder, device):
    recorder.interprets = True
    for tokens, is_warm in ((3, False), (4, True), (70, False), (75, True)):
        problem = Problem.random(device, tokens)
        names = "input", "gate_up_weights", "gate_up_bias", "route_weights", "down_weights"
        operands, before = Operands(*map(problem.arrays.get, names)), recorder.general_launches
        out = dispatch.route_and_perform(problem.ids, problem.experts, operands, SWIGLU)
        assert (recorder.general_launches == before) == is_warm
        assert torch.equal(out, problem.call(problem.ids, problem.arrays))
