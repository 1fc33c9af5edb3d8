"""The MoE calls among torch's other features: `out=`, float16, NaN, fake tensors and export."""

import pytest
import torch
from moe_problems import DEVICES, Problem, assert_same_bits, error
from torch._subclasses import FakeTensorMode

from tilekit import TilekitError
from tilekit.moe import Fp8Weights, MoeInputMode, MoeRouting, expert_layer, topk_gating

on_both = pytest.mark.parametrize("device", DEVICES)
both_calls = pytest.mark.parametrize(
    "mode", [None, MoeInputMode.TOKEN_ROWS], ids=["layer", "matmul"]
)


@on_both
def test_slices_of_a_buffer_serve_as_out_from_step_to_step(device):
    problem = Problem.random(device)
    due, buffer = problem.solve(), problem.upstream.new_empty(50, 24)
    for start in (0, 0, 8):
        assert_same_bits(problem.solve(out=buffer[start : start + 21]), due)
    for is_kept in (True, False, False):
        first, second = problem.leaves(), problem.leaves()
        problem.call(problem.ids, first, out=buffer[:21])
        if is_kept:
            buffer[:21].backward(problem.upstream * 0, retain_graph=True)
        problem.call(problem.ids, second, out=buffer[21:42])
        buffer[:42].backward(problem.upstream.repeat(2, 1))
        assert all(torch.equal(own["input"].grad, due["input"]) for own in (first, second))


@on_both
@pytest.mark.parametrize("is_slice", [False, True])
def test_an_overwritten_out_no_longer_trains_what_filled_it_before(device, is_slice):
    problem, buffer = Problem.random(device), torch.empty(21, 24, device=device).bfloat16()
    out, earlier = buffer[:] if is_slice else buffer, problem.leaves()
    problem.call(problem.ids, earlier, out=out)
    problem.call(problem.ids, problem.arrays, out=out)
    assert out.requires_grad == is_slice
    if is_slice:
        out.sum().backward()
        assert not any(leaf.grad.any() for leaf in earlier.values())


@on_both
@both_calls
@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ({"weights": 16, "route_weights": 0.001, "upstream": 4000}, None),
        ({"weights": 0.001, "upstream": 1e-5}, ["route_weights"]),
        ({"input": 0.001, "route_weights": 0.0002, "upstream": 4000}, ["weights"]),
    ],
    ids=["overflow", "small upstream", "small rows"],
)
def test_float16_gradients_keep_what_torchs_own_keep(device, mode, sizes, wanted):
    problem, last = Problem.random(device, mode=mode, dtype=torch.float16), "down_weights"
    names = {"weights": "expert_weights" if mode else last}
    if "input" in sizes and not mode:
        sizes = sizes | {"input": 0.05}  # the activation squares it
    for name, size in sizes.items():
        (problem.upstream if name == "upstream" else problem.arrays[names.get(name, name)]).mul_(
            size
        )
    solution, exact = problem.solve(wanted and [names.get(n, n) for n in wanted]), problem.exact()
    assert all(error(solution[name], exact[name]) < 0.002 for name in solution.keys() - {"out"})


@on_both
@both_calls
@pytest.mark.parametrize("tokens", [1, 40, 400])
@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_an_active_routes_weight_spoils_even_a_row_of_zeros(device, mode, tokens, weight):
    problem = Problem(torch.tensor([[1, 4]] * tokens, device=device), 4, mode=mode)
    problem.arrays["expert_weights" if mode else "down_weights"].zero_()
    problem.arrays["route_weights"][:, 1] = problem.arrays["route_weights"][0, 0] = weight
    solution = problem.solve(["input"])
    for rows in (solution["out"], solution["input"]):
        assert rows[0].isnan().all() and not rows[1:].any()


class Block(torch.nn.Module):
    def forward(self, x, logits, gate_up, down):
        ids, weights = topk_gating(logits, 2)
        return expert_layer(x, gate_up, down, MoeRouting(ids, 4), weights)


def arguments_of_block():
    return tuple(torch.randn(s).bfloat16() for s in ((6, 64), (6, 4), (4, 96, 64), (4, 64, 48)))


@pytest.mark.parametrize(
    "without_data", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"]
)
def test_meta_and_fake_tensors_give_shapes_and_errors(without_data):
    with without_data:
        x, logits, gate_up, down = arguments_of_block()
        out = Block()(
            x.requires_grad_(), logits, Fp8Weights.quantize(gate_up), down.requires_grad_()
        )
        out.sum().backward()
        assert (type(out), out.device, out.shape) == (type(x), x.device, (6, 64))
        assert (x.grad.shape, down.grad.shape) == (x.shape, down.shape)
        with pytest.raises(TilekitError, match="`input` has shape"):
            Block()(x[:5], logits, gate_up, down)


@pytest.mark.parametrize("imports", ["torch, tilekit.moe", "tilekit.moe, torch"])
@pytest.mark.exhaustive
def test_an_exported_program_loads_in_another_process(python, tmp_path, imports):
    arguments = arguments_of_block()
    torch.export.save(torch.export.export(Block(), arguments), tmp_path / "block.pt2")
    torch.save((arguments, Block()(*arguments)), tmp_path / "io.pt")
    script = f"""
        import {imports}
        arguments, due = torch.load("io.pt")
        print(torch.equal(torch.export.load("block.pt2").module()(*arguments), due))
    """
    assert python(script=script).stdout == "True\n"


@on_both
@pytest.mark.parametrize("tokens", [0, 1, 64, 100, 300])
def test_the_routing_op_writes_all_of_its_results(device, tokens, monkeypatch):
    def stale(self, size, **options):
        return torch.full(
            (size,) if isinstance(size, int) else size, 77777, device=device, **options
        )

    ids = torch.randint(5, (tokens, 2), device=device)
    monkeypatch.setattr(torch.Tensor, "new_empty", stale)
    assert not any((table == 77777).any() for table in torch.ops.tilekit.moe_route(ids, 4, None))


@on_both
@pytest.mark.parametrize("tokens", [2, 40, 130, 300])
def test_the_longer_tables_of_the_routing_op_give_the_same_bits(device, tokens):
    problem = Problem.random(device, tokens, biased=True)
    torch._dynamo.reset()
    route = torch.compile(lambda ids: MoeRouting(ids, 4), backend="eager", fullgraph=True)
    for _ in range(2):  # a repeat takes the warm path
        solution = problem.solve(
            call=lambda ids, arrays: expert_layer(routing=route(ids), **arrays)
        )
        assert_same_bits(solution, problem.solve())
