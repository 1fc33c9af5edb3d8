import multiprocessing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from moe_problems import DEVICES, GPT_OSS, FourBitProblem, Problem, assert_same_bits, error

from tilekit import TilekitError
from tilekit.moe import expert_parallel_layer

BY_TOKEN = ("input", "route_weights", "out")


def solve_share(problem, tokens, experts, wanted=None, group=None, **changes):
    """One rank's part of the problem."""
    wanted = problem.arrays if wanted is None else wanted
    leaves = {
        name: array[tokens if name in BY_TOKEN else experts].detach().requires_grad_(name in wanted)
        for name, array in problem.arrays.items()
    }
    options = {"topk_ids": problem.ids[tokens], "activation": problem.activation, "group": group}
    out = expert_parallel_layer(**leaves | options | changes)
    if out.requires_grad:
        out.backward(problem.upstream[tokens])
    return {"out": out} | {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}


def check_share(problem, tokens, experts, wanted=None, group=None):
    solution, exact = solve_share(problem, tokens, experts, wanted, group), problem.exact()
    for name, value in solution.items():
        assert error(value, exact[name][tokens if name in BY_TOKEN else experts]) < 1e-2, name
    assert_same_bits(solve_share(problem, tokens, experts, wanted, group), solution)


def run_rank(rank, rendezvous):
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=3, rank=rank)
    problem = Problem.random("cpu", 8, 3, 8, activation=GPT_OSS, biased=True, transposed=True)
    tokens, experts = slice(*(0, 3, 3, 8)[rank:][:2]), slice(*(0, 3, 5, 8)[rank:][:2])
    check_share(problem, tokens, experts)  # rank 1 has no tokens, and the shares differ
    check_share(problem, tokens, experts, [] if rank == 1 else None)
    check_share(problem, tokens, experts, [])
    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(TilekitError, match="no rank of `group`"):
            solve_share(problem, tokens, experts, group=pair)
    else:
        check_share(problem, tokens, slice(2 * rank, 2 * rank + 4), group=pair)
    problem.ids %= 5  # no token goes to rank 2
    check_share(problem, tokens, experts)

    bad = {"route_weights": torch.ones(2)} if rank == 2 else {}
    with pytest.raises(TilekitError, match="`route_weights`" if bad else r"ranks \[2\]"):
        solve_share(problem, tokens, experts, **bad)
    other = {"route_weights": torch.ones(3, 3).bfloat16()} if rank == 0 else {}
    with pytest.raises(TilekitError, match=r"route_weights is \[0, 1, 1\]"):
        solve_share(problem, tokens, experts, **other)
    dist.destroy_process_group()


@pytest.mark.exhaustive
def test_three_ranks_and_two_of_them(tmp_path):
    multiprocessing.set_forkserver_preload(["torch", "tilekit.moe", "pytest"])
    arguments = (tmp_path / "rendezvous",)
    torch.multiprocessing.start_processes(run_rank, arguments, 3, start_method="forkserver")


def test_without_a_process_group():
    with pytest.raises(TilekitError, match="init_process_group"):
        solve_share(Problem.random("cpu"), slice(None), slice(None))


@pytest.mark.parametrize("device", DEVICES)
def test_one_rank_alone_and_under_torch_compile(device):
    backend, problem = "nccl" if device == "cuda" else "gloo", Problem.random(device)
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
    try:
        check_share(problem, slice(None), slice(None))
        compiled = torch.compile(expert_parallel_layer, backend="eager")
        out = compiled(topk_ids=problem.ids, **problem.arrays)
        assert torch.equal(out, problem.call(problem.ids, problem.arrays))
        packed = FourBitProblem.random(device, format="nvfp4")

        def call(ids, arrays):
            return expert_parallel_layer(topk_ids=ids, **arrays | packed.stacks)

        packed.check(packed.solve(call=call))
    finally:
        dist.destroy_process_group()
