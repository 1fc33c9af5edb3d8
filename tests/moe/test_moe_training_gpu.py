import pytest
import torch
from moe_problems import ACTIVATIONS, GPT_OSS, Problem, assert_same_bits, error

from tilekit.moe import MoeInputMode, MoeRouting, expert_layer, routed_grouped_matmul

pytestmark = pytest.mark.gpu


def leaf(*shape, deviation=1.0):
    values = torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, deviation)
    return values.requires_grad_()


@pytest.fixture(autouse=True)
def memory_returned():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("tokens", [9, 250, 400])
@pytest.mark.parametrize("activation", [ACTIVATIONS["geglu"], GPT_OSS], ids=["stacked", "paired"])
def test_full_tiles_of_transposed_weights(tokens, activation):
    options = {"activation": activation, "biased": True, "transposed": True}
    problem = Problem.random("cuda", tokens, hidden=264, inner=256, **options)
    problem.check(problem.solve())


def test_twenty_runs_give_the_same_gradients():
    problem = Problem.random("cuda", 4097, 16, 128, hidden=256, inner=128, biased=True)
    first = problem.solve()
    for _ in range(20):
        assert_same_bits(problem.solve(), first)


def test_a_captured_training_step_follows_changed_ids():
    problem, graph = Problem.random("cuda"), torch.cuda.CUDAGraph()
    problem.solve()
    with torch.cuda.graph(graph):
        captured = problem.solve()
    problem.ids.random_(-1, 4)
    graph.replay()
    assert_same_bits(captured, problem.solve())


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "inner", "transposed"),
    [
        (32767, 8, 8, 64, 8192, False),  # the activations just fit, and the preactivations do not
        (32767, 8, 8, 8192, 64, False),  # the routed rows just fit, and the padded ones do not
        (64, 8, 1023, 2048, 1024, False),  # the first weights are near 2^32
        (64, 8, 1023, 2048, 1024, True),
    ],
)
def test_gradients_at_the_i32_limit(tokens, top_k, experts, hidden, inner, transposed):
    """The last token alone goes to the last expert, so both lie at the far end of every array."""

    def stack(n, k):
        shape = (k, n) if transposed else (n, k)
        weights = leaf(experts, *shape, deviation=k**-0.5)
        return weights.mT if transposed else weights

    ids = torch.randint(experts - 1, (tokens, top_k), device="cuda")
    ids[-1] = experts - 1
    scales = torch.rand(ids.shape, device="cuda", requires_grad=True)
    leaves = leaf(tokens, hidden), stack(2 * inner, hidden), stack(hidden, inner), scales
    routing = MoeRouting(ids, experts)
    out = expert_layer(*leaves[:3], routing, leaves[3], allow_large_weights=True)
    ours = out, *torch.autograd.grad(out, leaves, out.detach())
    x, gate_up, down, scales = last = [t[-1].detach().double().requires_grad_() for t in leaves]
    gate, up = (gate_up @ x).chunk(2)
    exact = down @ (torch.nn.functional.silu(gate) * up) * scales.sum()
    for mine, due in zip(
        ours, (exact, *torch.autograd.grad(exact, last, out[-1].double())), strict=True
    ):
        assert error(mine[-1], due) < 0.01


def test_the_matmuls_gradients_at_the_i32_limit():
    x, weights = leaf(32767, 64), leaf(8, 8192, 64)
    ids = torch.randint(7, (32767, 8), device="cuda")
    ids[-1] = 7
    out = routed_grouped_matmul(x, weights, MoeRouting(ids, 8), MoeInputMode.TOKEN_ROWS)
    of_x, of_weights = torch.autograd.grad(out, (x, weights), out.detach())
    upstream = out[-8:].double().sum(0)
    assert error(of_x[-1], upstream @ weights[-1].double()) < 2**-8
    assert error(of_weights[-1], upstream.outer(x[-1].double())) < 2**-8
