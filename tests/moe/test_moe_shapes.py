"""The ways in which the work follows the counts: tall blocks and single routes."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from moe_problems import ACTIVATIONS, DEVICES, Problem

import tilekit
from tilekit.moe import MoeInputMode, MoeRouting

on_both = pytest.mark.parametrize("device", DEVICES)
COUNTS = [0, 1, 128, 129, 160, 161, 256, 257, 288, 289, 140]
"""For each expert, and last for the inactive routes."""


def ids_with(counts, top_k=1):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    return ids.reshape(-1, top_k)


@pytest.mark.usefixtures("tilekit_backend")
@pytest.mark.parametrize("experts", [len(COUNTS) - 1, 17])
def test_a_block_is_tall_if_that_saves_the_next(experts):
    with tilekit.sanitize():
        *_, queue = MoeRouting(ids_with(COUNTS), experts)._tables
    plain, tall = queue[2 : 2 + queue[0]], queue[::-1][: queue[1]]
    assert tall.tolist() == [2, 4, 11, 14, 19]
    assert plain.tolist() == [0, 1, 6, 7, 8, 9, 10, 13, 16, 17, 18]


@on_both
@pytest.mark.parametrize(
    "options",
    [
        {"biased": True},
        {"transposed": True},
        {"transposed": True, "activation": ACTIVATIONS["gpt_oss"]},
        {"mode": MoeInputMode.TOKEN_ROWS},
    ],
    ids=["layer", "halves", "pairs", "matmul"],
)
@pytest.mark.exhaustive
def test_experts_on_either_side_of_a_tall_block(device, options):
    ids = torch.from_numpy(ids_with(COUNTS, 3)).to(device)
    problem = Problem(ids, len(COUNTS) - 1, hidden=136, inner=264, **options)
    problem.check(problem.solve())


@on_both
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 10), (3, 3)])
@pytest.mark.exhaustive
def test_a_decoding_step(device, activation, tokens, top_k):
    options = {"activation": ACTIVATIONS[activation], "biased": True, "hidden": 1048, "inner": 264}
    problem = Problem.random(device, tokens, top_k, 18, route_dtype=torch.bfloat16, **options)
    problem.ids[0, -1], problem.ids[-1, 0] = -1, 3
    solution = problem.check(problem.solve())
    assert torch.equal(problem.call(problem.ids, problem.arrays), solution["out"])


@on_both
def test_a_decoding_step_ignores_what_belongs_to_inactive_routes(device):
    problem = Problem(torch.tensor([[-1, 16], [2, 2], [5, 99]], device=device), 16, biased=True)
    with tilekit.sanitize() if device == "cpu" else nullcontext():
        before = problem.check({"out": problem.call(problem.ids, problem.arrays)})["out"]
    problem.arrays["input"][0] = problem.arrays["route_weights"][0] = torch.nan
    problem.arrays["route_weights"][2, 1] = torch.inf
    assert torch.equal(problem.call(problem.ids, problem.arrays), before) and not before[0].any()
