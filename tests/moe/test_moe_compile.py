import pytest
import torch
from moe_problems import DEVICES, GPT_OSS, Problem, assert_same_bits

from tilekit import TilekitError
from tilekit.moe import MoeInputMode, MoeRouting, expert_layer, topk_gating

on_both = pytest.mark.parametrize("device", DEVICES)
TOKEN_ROWS, ROUTED_ROWS = MoeInputMode


def compiled(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


@on_both
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"activation": GPT_OSS, "biased": True, "transposed": True}, None),
        ({}, ["input"]),
        ({"mode": TOKEN_ROWS, "biased": True}, None),
        ({"mode": TOKEN_ROWS, "biased": True}, ["input"]),
    ],
)
@pytest.mark.exhaustive
def test_gradients_have_the_bits_of_eager_ones(device, options, wanted):
    problem = Problem.random(device, **options)
    call = compiled(problem.call, "inductor" if device == "cuda" else "aot_eager", dynamic=True)
    assert_same_bits(problem.solve(wanted, call), problem.solve(wanted))


@on_both
def test_a_changing_token_count_does_not_recompile(device):
    def block(x, logits, gate_up, down):
        ids, weights = topk_gating(logits, 2, renormalize=True)
        return expert_layer(x, gate_up, down, MoeRouting(ids, 4), weights)

    arrays = Problem.random(device).arrays
    weights = [torch.nn.Parameter(arrays[name]) for name in ("gate_up_weights", "down_weights")]
    call = compiled(block, dynamic=True)
    for tokens in (21, 2, 70):
        x, logits = torch.randn(tokens, 24, device=device), torch.randn(tokens, 4, device=device)
        leaves = x.bfloat16().requires_grad_(), logits.requires_grad_(), *weights
        with torch.compiler.set_stance("default" if tokens == 21 else "fail_on_recompile"):
            ours, eager = (torch.autograd.grad(f(*leaves).sum(), leaves) for f in (call, block))
        assert all(map(torch.equal, ours, eager))


@on_both
def test_a_routing_crosses_the_edge_of_a_graph_both_ways(device):
    problem = Problem.random(device)
    expected, routing = problem.call(problem.ids, problem.arrays), MoeRouting(problem.ids, 4)
    assert torch.equal(compiled(expert_layer)(routing=routing, **problem.arrays), expected)
    routing = compiled(lambda ids: MoeRouting(ids, 4))(problem.ids)
    assert torch.equal(expert_layer(routing=routing, **problem.arrays), expected)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda given: {"out": torch.zeros(5, 21, 24, dtype=torch.bfloat16)},
        lambda given: {"out": torch.zeros(21, 24, dtype=torch.int8)},
        lambda given: {"out": given["input"]},
        lambda given: {"input": given["input"][:, ::2]},
        lambda given: {"down_weights": given["down_weights"][0, 0]},
        lambda given: {"route_weights": None},
        lambda given: {"ids": given["ids"].flatten()},
    ],
)
def test_bad_arrays_raise_the_errors_of_eager_calls(spoil):
    def call(ids, out=None, **arrays):
        problem.call(ids, arrays, out=out)
        return None if out is not None else problem.call(ids, arrays)

    problem, messages = Problem.random("cpu"), set()
    given = problem.arrays | {"ids": problem.ids}
    for function in (call, compiled(call)):
        with pytest.raises(TilekitError) as raised:
            function(**given | spoil(given))
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("bad", [{"stream": "default"}, {"activation": "gelu"}])
def test_other_bad_arguments_are_named(bad):
    problem = Problem.random("cpu")
    arguments = problem.arrays | bad | {"routing": MoeRouting(problem.ids, 4)}
    with pytest.raises(TilekitError, match=f"`{next(iter(bad))}`"):
        compiled(expert_layer, fullgraph=False)(**arguments)


def test_out_is_written_and_a_raw_stream_handle_is_traced():
    problem = Problem.random("cpu")
    out = torch.empty_like(problem.upstream)
    assert compiled(problem.call)(problem.ids, problem.arrays, out=out, stream=0) is out
    assert torch.equal(out, problem.call(problem.ids, problem.arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_named_stream_is_honoured(backend):
    """The input is right only for work that waits its turn on the stream."""
    problem = Problem.random("cuda")
    expected, x = problem.solve(), problem.arrays["input"]
    call, values = compiled(problem.call, backend) if backend else problem.call, x.clone()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        problem.solve(call=call, stream=stream)
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            x.data.copy_(values)
        solution = problem.solve(call=call, stream=stream)
        torch.cuda.synchronize()
        assert_same_bits(solution, expected)


@pytest.mark.parametrize("first", ["torch._dynamo", "torch._inductor.compile_fx"])
def test_dynamo_is_not_imported_for_the_ops_and_learns_of_them_later(python, first):
    script = f"""
        import sys, torch, tilekit.moe
        from tilekit.ops.torch_op import _call_on_torch_stream
        tilekit.moe.topk_gating(torch.randn(3, 8, requires_grad=True), 2)[1].sum().backward()
        print("torch._dynamo" in sys.modules)
        import {first}
        print(torch._dynamo.trace_rules.is_callable_allowed(_call_on_torch_stream))
    """
    assert python(script=script).stdout == "False\nTrue\n"
