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
