import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from moe_problems import ACTIVATIONS, DEVICES, GPT_OSS, Problem, assert_same_bits

import tilekit
from tilekit import TilekitError
from tilekit.core import modes
from tilekit.moe import MoeInputMode, MoeRouting, routed_grouped_matmul
from tilekit.ops.operation import Operation
from tilekit.testing.strategies import moe_routings

TOKEN_ROWS, ROUTED_ROWS = MoeInputMode
on_both = pytest.mark.parametrize("device", DEVICES)
both_calls = pytest.mark.parametrize("mode", [None, TOKEN_ROWS], ids=["layer", "matmul"])


@pytest.fixture(autouse=True)
def sanitized(request):
    with nullcontext() if request.node.get_closest_marker("gpu") else tilekit.sanitize():
        yield


@on_both
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(device, name):
    problem = Problem.random(device, activation=ACTIVATIONS[name])
    problem.check(problem.solve())


@on_both
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (3, {"activation": GPT_OSS, "biased": True, "transposed": True}),
        (70, {"biased": True, "transposed": True, "dtype": torch.float16}),
        (150, {"activation": GPT_OSS, "route_dtype": torch.bfloat16, "hidden": 264, "inner": 136}),
        (260, {"activation": GPT_OSS, "biased": True, "transposed": True}),
        (330, {"hidden": 33, "inner": 17, "biased": True}),
    ],
)
@pytest.mark.exhaustive
def test_every_block_height(device, tokens, options):
    problem = Problem.random(device, tokens, **options)
    problem.check(problem.solve())


@on_both
@settings(max_examples=8)
@given(
    moe_routings(max_tokens=90, max_top_k=3),
    st.sampled_from([(24, 40), (33, 17)]),
    st.sampled_from([None, None, *MoeInputMode]),
    st.sampled_from(list(ACTIVATIONS.values())),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.fixed_dictionaries(dict.fromkeys(["biased", "transposed", "weighted"], st.booleans())),
    st.booleans(),
)
@pytest.mark.exhaustive
def test_any_routing_and_options(device, routing, sizes, mode, activation, dtype, flags, narrow):
    (ids, experts), route_dtype = routing, dtype if narrow else torch.float32
    arguments = torch.from_numpy(ids).to(device), experts, *sizes, mode, activation
    problem = Problem(*arguments, dtype=dtype, route_dtype=route_dtype, **flags)
    problem.check(problem.solve())


@on_both
@pytest.mark.parametrize("mode", [None, ROUTED_ROWS], ids=["layer", "matmul"])
def test_1023_experts_with_most_tokens_on_the_last(device, mode):
    ids = torch.tensor([[1022, 0], [1022, 511], [1023, 1022]] * 7, device=device)
    problem = Problem(ids, 1023, mode=mode, biased=True)
    problem.check(problem.solve())


@on_both
@both_calls
def test_idle_experts_get_zeros_and_inactive_routes_give_nothing(device, mode):
    problem = Problem.random(device, mode=mode, biased=True)
    problem.ids[5] = -1
    clean, inactive = problem.check(problem.solve()), (problem.ids < 0) | (problem.ids == 4)
    assert not clean["route_weights"][inactive].any() and not clean["input"][5].any()
    for name, array in problem.arrays.items():
        if name not in ("input", "route_weights"):
            assert not clean[name][0].any()
            array[0] = torch.nan
    problem.arrays["route_weights"][inactive] = problem.arrays["input"][5] = torch.nan
    problem.upstream[inactive.flatten() if mode else 5] = torch.nan
    assert_same_bits(problem.solve(), clean)


@on_both
@both_calls
def test_no_tokens_give_zero_gradients_and_no_launch(device, mode):
    problem, before = Problem.random(device, 0, mode=mode, biased=True), tilekit.counters()
    solution = problem.check(problem.solve())
    assert not any(gradient.any() for gradient in solution.values())
    assert tilekit.counters() == before


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Operation.plan
    monkeypatch.setattr(Operation, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    with modes.changed():  # the warm path makes no plan
        yield made


@on_both
@both_calls
def test_only_what_is_wanted_is_computed(device, mode, plans):
    problem = Problem.random(device, mode=mode, biased=True)
    everything, launches = problem.solve(), len(plans[-1].steps)
    for name in problem.arrays:
        assert_same_bits(problem.solve([name]), {key: everything[key] for key in ("out", name)})
        computed = {other for other in problem.arrays if f"{other}_gradient" in plans[-1].arrays}
        assert computed == {name} and len(plans[-1].steps) < launches


@on_both
def test_training_gives_the_bits_of_inference_and_keeps_little(device):
    problem, kept = Problem.random(device, activation=GPT_OSS, biased=True, transposed=True), []
    leaves = problem.leaves(["input", "route_weights"])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        out = problem.call(problem.ids, leaves)
    assert torch.equal(out, problem.call(problem.ids, problem.arrays))
    new = [t.shape for t in kept if not any(t is leaf for leaf in leaves.values())]
    assert new == [(problem.ids.numel(), 2 * problem.inner)]
    assert not any(t is leaves["input"] for t in kept)


@on_both
def test_gradients_have_the_strides_of_their_weights(device):
    problem = Problem.random(device, transposed=True)
    leaves = problem.leaves()
    gradients = torch.autograd.grad(problem.call(problem.ids, leaves).sum(), list(leaves.values()))
    assert [g.stride() for g in gradients] == [leaf.stride() for leaf in leaves.values()]


@on_both
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    problem = Problem.random(device)

    def checkpointed(ids, leaves):
        def call(*arrays):
            return problem.call(ids, dict(zip(leaves, arrays, strict=True)))

        return torch.utils.checkpoint.checkpoint(call, *leaves.values(), use_reentrant=reentrant)

    assert_same_bits(problem.solve(call=checkpointed), problem.solve())


@on_both
def test_out_carries_the_gradient_and_lets_earlier_graphs_go(device):
    problem = Problem.random(device)
    out, leaves = torch.empty_like(problem.upstream), problem.leaves()
    assert problem.call(problem.ids, leaves, out=out) is out
    earlier = weakref.ref(leaves.pop("input"))
    assert_same_bits(problem.solve(out=out), problem.solve())
    gc.collect()
    assert earlier() is None
    with pytest.raises(TilekitError, match="`out` has shape"):
        problem.solve(out=out[None, 0])


def test_a_call_that_passed_does_not_vouch_for_another():
    problem = Problem.random("cpu")
    expected, x = problem.solve(), problem.arrays["input"]
    for bad in (x.half(), x[1:], x.T.contiguous().T):
        problem.arrays["input"] = bad
        with pytest.raises(TilekitError, match="`input`"):
            problem.solve()
    problem.arrays["input"] = x
    assert_same_bits(problem.solve(), expected)
    problem.arrays["gate_up_weights"].untyped_storage().resize_(0)
    with pytest.raises(TilekitError, match="storage was freed"):
        problem.solve()


def test_what_cannot_be_differentiated_is_refused():
    problem = Problem.random("cpu")
    leaves = problem.leaves()
    with pytest.raises(TilekitError, match="no second derivatives"):
        torch.autograd.grad(
            problem.call(problem.ids, leaves).sum(), leaves["input"], create_graph=True
        )
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        dual = torch.autograd.forward_ad.make_dual(*[problem.arrays["input"]] * 2)
        problem.call(problem.ids, problem.arrays | {"input": dual})
    out = problem.call(problem.ids, leaves)
    problem.arrays["down_weights"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_other_libraries_arrays_may_stand_beside_a_tensor():
    x = torch.ones(3, 8, dtype=torch.bfloat16, requires_grad=True)
    routing = MoeRouting(np.zeros((3, 2), np.int32), 1)
    weights = np.ones((1, 8, 5), bfloat16).swapaxes(1, 2)
    routed_grouped_matmul(x, weights, routing, TOKEN_ROWS).sum().backward()
    assert (x.grad == 10).all()


@pytest.mark.gpu
def test_the_backward_pass_stays_on_the_backend_of_the_forward_pass():
    problem = Problem.random("cpu")
    on_gpu, leaves = replace(problem, ids=problem.ids.cuda()).solve(), problem.leaves()
    with tilekit.backend("cuda"):
        out = problem.call(problem.ids, leaves)
    with tilekit.backend("reference"):
        out.backward(problem.upstream)
    assert all(torch.equal(leaf.grad, on_gpu[name].cpu()) for name, leaf in leaves.items())
