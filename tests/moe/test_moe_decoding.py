"""The matrix-vector kernels on FP8 and 4-bit weights, which they read in runs of 16 bytes."""

import pytest
import torch
from moe_problems import ACTIVATIONS, FourBitProblem, Fp8Problem, Problem

import tilekit
from tilekit.ops.plan import Machine


@pytest.mark.parametrize(
    ("kind", "top_k", "options"),
    [
        (Fp8Problem, 6, {"hidden": 1040, "inner": 264, "biased": True}),
        (Fp8Problem, 1, {"hidden": 2560, "inner": 128, "per": "channel"}),
        (Fp8Problem, 8, {"hidden": 2048, "inner": 512, "biased": True}),
        (Fp8Problem, 2, {"hidden": 4096, "inner": 1024, "activation": ACTIVATIONS["gpt_oss"]}),
        (FourBitProblem, 8, {"hidden": 2880, "inner": 96, "activation": ACTIVATIONS["gpt_oss"]}),
        (FourBitProblem, 3, {"hidden": 208, "inner": 1040, "format": "nvfp4 in halves"}),
        (FourBitProblem, 16, {"hidden": 128, "inner": 384, "format": "int4 by 128"}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
@pytest.mark.exhaustive
def test_rows_of_several_steps_are_as_accurate_as_bfloat16(device, kind, top_k, options):
    """Some rows end within a step, and some within a run."""
    problem = kind.random(device, 2, top_k, **options)
    assert not problem.plan(Machine.of("sm_90")).gemms
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    assert out.any() and Problem.check(problem, {"out": out})


def test_fp8_takes_longer_steps_and_then_taller_blocks_and_a_warm_up_finds_them():
    problem = Fp8Problem.random("cpu", 1, 8, 2, hidden=2048, inner=512)
    own, machine = problem.request().operation, Machine.of("sm_90")
    plans = [own.plan(tokens, machine) for tokens in (1, 2)]
    shapes = [[(s.args[-1].rows, s.args[-1].depth) for s in plan.steps[1:]] for plan in plans]
    assert shapes == [[(4, 2048), (4, 256)], [(4, 2048), (8, 128)]]
    due = {launch.specialization for plan in plans for launch in plan.without_storage()}
    assert due < set(own.specializations("sm_90", range(1, 9)))
