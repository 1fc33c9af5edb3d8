"""4-bit experts that are widened to 16 bits, a few at a time."""

import pytest
import torch
from moe_problems import (
    FOUR_BIT,
    GPT_OSS,
    FourBitProblem,
    assert_same_bits,
    dequantised,
    error,
    four_bit_operation,
)

import tilekit
from tilekit.moe import MoeInputMode, grouped_matmul, warmup_token_counts
from tilekit.moe.plans import widening
from tilekit.ops.plan import Machine

TOKENS = 1800
"""With two routes each, they make five experts worth widening."""


@pytest.fixture
def in_windows(monkeypatch):
    """Five experts of 64 x 96 go in windows of two, and of 96 x 32 in windows of three."""
    monkeypatch.setattr(widening, "MOST_WEIGHTS", 2 * 64 * 96)
    monkeypatch.setattr(widening, "_FEW_EXPERTS", 1)


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("mxfp4", {"activation": GPT_OSS}),
        pytest.param(
            "nvfp4 in halves",
            {"mode": MoeInputMode.TOKEN_ROWS, "dtype": torch.float16},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_window_takes_its_own_blocks_and_biases(recorder, device, format, options):
    recorder.interprets = True
    sizes = {"hidden": 96, "inner": 64 if "mode" in options else 32}
    problem = FourBitProblem.random(
        device, TOKENS, 2, 5, format=format, biased=True, **sizes, **options
    )
    recorder.take()
    solution = problem.check(problem.solve())
    kernels = [launch.key.kernel for launch in recorder.take()]
    assert kernels.count("unpack_tiles") == (6 if "mode" in options else 10)
    before = recorder.general_launches
    assert_same_bits(problem.solve(), solution)
    assert recorder.general_launches == before


def test_a_layer_may_widen_only_its_smaller_stack(recorder, monkeypatch, device):
    recorder.interprets = True
    monkeypatch.setattr(widening, "MOST_WEIGHTS", 8 * 160 * 32)
    problem = FourBitProblem.random(device, 720, 2, 2, hidden=160, inner=32)
    recorder.take()
    out = problem.call(problem.ids, problem.arrays)
    assert [launch.key.kernel for launch in recorder.take()].count("unpack_tiles") == 1
    problem.check({"out": out})


@pytest.mark.usefixtures("in_windows")
def test_sorted_rows_with_windows_that_are_empty(device):
    stack = FOUR_BIT["int4"](torch.randn(5, 64, 96).to(device, torch.bfloat16))
    rows = torch.randn(2 * TOKENS, 96).to(device, torch.bfloat16)
    ends = torch.tensor([0, 0, 3000, 3001, 3001], dtype=torch.int32, device=device)
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = grouped_matmul(rows, stack, ends)
    exact, rows = dequantised(stack), rows.cpu().double()
    assert error(out[:3000], rows[:3000] @ exact[2].T) < 2**-8 and not out[3001:].any()
    assert error(out[3000], exact[3] @ rows[3000]) < 2**-8


@pytest.mark.exhaustive
def test_a_warm_up_covers_every_way_of_multiplying():
    problem = FourBitProblem.random("cpu", 400, 2, 1, hidden=32, inner=32)
    gate_up, down = problem.stacks.values()
    warmup_token_counts(400, 2, gate_up, down_weights=down, ids_dtype="int64")
    with tilekit.frozen():
        for tokens in (1, 20, 350, 351):
            own = {name: array[:tokens] for name, array in problem.arrays.items()}
            assert problem.call(problem.ids[:tokens] * 0, own).any()


@pytest.mark.parametrize(
    ("experts", "hidden", "inner", "routes_each", "widened"),
    [
        (8, 4096, 14336, 1408, 2),
        (256, 7168, 2048, 704, 2),
        (16, 5120, 4096, 1400, 1),  # large experts are not widened yet
        (2, 8192, 16384, 1408, 1),  # nor ever one that is too large
        (1023, 1024, 256, 704, 2),
    ],
)
def test_the_workspace_stays_under_512_mib(experts, hidden, inner, routes_each, widened):
    own = four_bit_operation("mxfp4", experts, 8, hidden, inner)
    plan = own.plan(routes_each * experts // 8, Machine.of(None))
    (allocated,) = {name for name in plan.arrays if "widened" in name} - plan.hosts().keys()
    assert plan.arrays[allocated].nbytes < 512 << 20 and len(plan.overlays) == 2 * widened
