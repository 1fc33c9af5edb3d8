"""A layer's first GEMM where it rounds its own results to FP8 for the second."""

from functools import partial

import pytest
import torch
from moe_problems import ACTIVATIONS, Fp8Problem, assert_same_bits

import tilekit
from tilekit.moe import Activation
from tilekit.moe.common.configs import Tiles
from tilekit.moe.plans import layer
from tilekit.moe.tiles import shipped
from tilekit.ops.plan import Machine

EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture
def rounds_from(replan):
    """Lets small layers round as large ones do, from so many columns of the first GEMM."""
    return partial(replan, layer, "_LEAST_ROUNDING_COLUMNS")


def rounds_in_its_gemm(plan):
    return bool(plan.gemms[0].config.rounds_out_from)


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({"activation": Activation(interleaved=True, offset=1), "biased": True}, None),
        pytest.param({"dtype": torch.float16, "per": "channel"}, None, marks=EXHAUSTIVE),
        pytest.param({"activation": ACTIVATIONS["relu2"]}, None, marks=EXHAUSTIVE),
        pytest.param({}, Tiles(64, 128, 1, 8, swap=True, shrinks=True), marks=EXHAUSTIVE),
        pytest.param({"activation": ACTIVATIONS["relu2"]}, Tiles(256, 128, 1), marks=EXHAUSTIVE),
    ],
    ids=["biased", "fp16", "not gated", "narrow tiles", "wide tiles"],
)
def test_rounding_in_the_gemm_changes_no_bit(rounds_from, replan, device, options, tiles):
    """Some routes are inactive, and two experts overflow their blocks."""
    if tiles:
        replan(shipped, "for_gemm", lambda _, own: tiles if own.share != "tall" else None)
    problem = Fp8Problem.random(device, 190, 2, 3, hidden=256, inner=256, **options)
    rounds_from(2**31)
    due = problem.solve(["input", "route_weights"])
    assert not rounds_in_its_gemm(problem.plan(Machine.of(None)))
    rounds_from(0)
    plan = problem.plan(Machine.of(None))
    assert rounds_in_its_gemm(plan) and "activated" not in plan.workspaces
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        assert torch.equal(problem.call(problem.ids, problem.arrays), due["out"])
    assert_same_bits(problem.check(problem.solve(["input", "route_weights"])), due)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (60, {}),
        (190, {"inner": 192}),
        (190, {"hidden": 1152}),
        (190, {"transposed": True}),
    ],
    ids=["short blocks", "a part of a group", "long rows", "widened weights"],
)
def test_other_layers_keep_their_rows_in_16_bits(rounds_from, tokens, options):
    rounds_from(0)
    problem = Fp8Problem.random("cpu", tokens, 2, 3, **{"hidden": 128, "inner": 128} | options)
    assert not rounds_in_its_gemm(problem.plan(Machine.of(None)))


def test_a_warm_up_finds_both_kinds_of_first_gemm(rounds_from):
    rounds_from(12 * 256)
    problem = Fp8Problem.random("cpu", 1, 2, 3, hidden=128, inner=128)
    own, counts = problem.request().operation, range(400, 700, 20)
    plans = [own.plan(tokens, Machine.of(None)) for tokens in counts]
    assert {rounds_in_its_gemm(plan) for plan in plans} == {False, True}
    due = {launch.specialization for plan in plans for launch in plan.without_storage()}
    assert set(own.specializations(None, counts)) == due
