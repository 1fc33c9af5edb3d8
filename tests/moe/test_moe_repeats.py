"""The warm path of whole calls, which only GPU tensors take."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from moe_problems import Problem, assert_same_bits

import tilekit
from tilekit.moe import MoeInputMode, MoeRouting, execution, topk_gating

pytestmark = pytest.mark.gpu


@pytest.fixture
def general_calls(monkeypatch):
    calls, run = [], execution.run
    monkeypatch.setattr(execution, "run", lambda *args: calls.append(0) or run(*args))
    return calls


@pytest.fixture
def warm():
    problem = Problem.random("cuda", biased=True)
    return problem, problem.call(problem.ids, problem.arrays)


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


def test_gating_repeats(general_calls):
    logits = torch.randn(2, 5, 12, device="cuda")
    topk_gating(logits[0].clone(), 1), general_calls.clear()
    ids, weights = topk_gating(logits[1].clone(), 1)
    assert torch.equal(ids[:, 0].long(), logits[1].argmax(1)) and not general_calls
    torch.testing.assert_close(weights[:, 0], logits[1].softmax(1).amax(1))
    with pytest.raises(tilekit.TilekitError, match="`top_k`"):
        topk_gating(logits[1].clone(), True)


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


def test_out_is_filled_and_marked_as_written(warm):
    problem, expected = warm
    for _ in range(2):
        version = (out := torch.zeros_like(expected))._version
        problem.call(problem.ids, problem.arrays, out=out)
        assert torch.equal(out, expected) and out._version > version


def test_a_repeat_follows_the_stream_and_the_backend(warm, general_calls, monkeypatch):
    problem, expected = warm
    side, x = torch.cuda.Stream(), torch.zeros_like(problem.arrays["input"])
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


def test_threads_do_not_mix_their_launches(warm):
    problem, _ = warm

    def call(factor):
        arrays = problem.arrays | {"input": problem.arrays["input"] * factor}
        return torch.stack([problem.call(problem.ids, arrays) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, range(4)))
    assert all(map(torch.equal, together, map(call, range(4))))


def test_nothing_of_the_callers_is_kept():
    problem = Problem.random("cuda", tokens=13)
    out = problem.call(problem.ids, problem.arrays)
    arrays = [weakref.ref(array) for array in (out, problem.ids, *problem.arrays.values())]
    del problem, out
    gc.collect()
    assert not any(array() is not None for array in arrays)


def test_a_routing_does_not_follow_later_changes_of_its_ids():
    problem = Problem.random("cuda", tokens=1, experts=16)
    for _ in range(2):
        routing = MoeRouting(ids := problem.ids.clone(), problem.experts)
        ids.zero_()
        problem.check({"out": tilekit.moe.expert_layer(routing=routing, **problem.arrays)})


def test_compare_sees_every_repeat(python):
    script = """
        import torch
        from tilekit.moe import MoeRouting
        for _ in range(3):
            MoeRouting(torch.zeros(3, 2, dtype=torch.int32, device="cuda"), 4)
    """
    stderr = python("-m", "tilekit", "run", "--compare", "script.py", script=script).stderr
    assert "3 launch(es), 1 distinct: 1 agree" in stderr, stderr
