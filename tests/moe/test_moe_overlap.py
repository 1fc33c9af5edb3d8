"""A layer's GEMMs where they overlap, and where the second one splits its sums into pieces."""

from dataclasses import replace
from itertools import groupby

import pytest
import torch
from moe_problems import (
    FOUR_BIT,
    GPT_OSS,
    FourBitProblem,
    Fp8Problem,
    Problem,
    assert_same_bits,
    four_bit_operation,
)

import tilekit
from tilekit.moe import Fp8Weights, MoeRouting, expert_layer
from tilekit.moe.common.configs import AFTER_HALVES, EVERY_BLOCK, ONE_HALF, Tiles
from tilekit.moe.plans import overlap
from tilekit.moe.tiles import shipped
from tilekit.ops.plan import Machine

EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture
def plan_as(replan):
    """Gives small layers the plans of large ones."""

    def choose(overlaps, piece=0, tiles=None):
        replan(overlap, "pays", lambda *_: overlaps)
        replan(overlap, "piece_of_k", lambda *_: piece)
        if tiles:
            replan(shipped, "for_gemm", lambda *_: tiles)

    return choose


def sanitized(problem):
    """Its output, and the configurations of its GEMMs."""
    gemms = problem.plan(Machine.of(None)).gemms
    with tilekit.sanitize() if problem.ids.is_cpu else torch.no_grad():
        return problem.call(problem.ids, problem.arrays), [gemm.config for gemm in gemms]


@pytest.mark.parametrize(
    ("kind", "tokens", "options"),
    [
        (Problem, 19, {"transposed": True, "activation": GPT_OSS}),
        (Fp8Problem, 19, {"hidden": 128, "inner": 256}),
        (FourBitProblem, 19, {"format": "int4", "inner": 96}),
        pytest.param(Fp8Problem, 90, {"hidden": 128, "inner": 144}, marks=EXHAUSTIVE),
        pytest.param(FourBitProblem, 45, {"dtype": torch.float16}, marks=EXHAUSTIVE),
        pytest.param(FourBitProblem, 90, {}, marks=EXHAUSTIVE),
    ],
    ids=["dense", "fp8", "unaligned scales", "fp8 that stays sorted", "fp16", "blocks that shrink"],
)
def test_overlapping_changes_no_bit(plan_as, device, kind, tokens, options):
    problem = kind.random(device, tokens, 2, 5, biased=True, **options)
    apart = problem.call(problem.ids, problem.arrays)
    plan_as(overlaps=True)
    out, configs = sanitized(problem)
    assert [config.share for config in configs] == [ONE_HALF, AFTER_HALVES]
    assert torch.equal(problem.check({"out": out})["out"], apart)


@pytest.mark.parametrize("persistent", [False, True])
def test_any_number_of_blocks_in_use(plan_as, device, persistent):
    """With one, the second half is empty. A persistent block has several tiles at the largest."""
    plan_as(overlaps=True, tiles=Tiles(16, 32, 1, persistent=persistent, group=2))
    problem = Problem.random(device, 20, 2, 8, hidden=2048 if persistent else 40, inner=8)
    for used in (1, 2, 5, 8):
        problem.ids[:] = torch.arange(40).reshape(20, 2) % used
        tokens = 8 if used == 1 else 20
        own = {n: a if a.dim() == 3 else a[:tokens] for n, a in problem.arrays.items()}
        due = problem.exact()["out"][:tokens]
        assert (problem.call(problem.ids[:tokens], own).cpu() - due).norm() < 2**-7 * due.norm()


@pytest.mark.parametrize(
    ("tokens", "overlaps"),
    [(19, False), (19, True), pytest.param(330, False, marks=EXHAUSTIVE)],
    ids=["one wave", "halves", "tall blocks"],
)
def test_strips_change_no_bit(plan_as, device, tokens, overlaps):
    """A block of slots has 131 tiles in the second GEMM, so its last strip is a short one."""
    problem = Problem.random(device, tokens, 2, 5, biased=True, hidden=2096, inner=24)
    singly = Tiles(16, 512, 1, chained=True, shrinks=True, group=2, swap=True)
    plan_as(overlaps, tiles=singly)
    due = problem.call(problem.ids, problem.arrays)
    plan_as(overlaps, tiles=replace(singly, persistent=True))
    assert problem.plan(Machine.of(None)).steps[-2].grid[0] < 5 * 131
    assert torch.equal(problem.check({"out": sanitized(problem)[0]})["out"], due)


def test_each_block_of_slots_has_a_strip_however_small_the_gpu():
    plan = four_bit_operation("int4", 1023, 8, 1024, 256).plan(900, Machine.of(None, 2))
    assert plan.gemms[-1].tiles.persistent
    assert plan.steps[-2].grid == (plan.sorting.blocks,)


@pytest.mark.parametrize(
    ("kind", "overlaps", "options"),
    [
        (Problem, False, {"inner": 600}),
        (FourBitProblem, True, {"inner": 608, "format": "int4"}),
        pytest.param(Fp8Problem, True, {"hidden": 128, "inner": 640}, marks=EXHAUSTIVE),
        pytest.param(FourBitProblem, False, {"inner": 768, "format": "nvfp4"}, marks=EXHAUSTIVE),
        pytest.param(
            FourBitProblem, False, {"inner": 640, "format": "int4 by rows"}, marks=EXHAUSTIVE
        ),
    ],
    ids=["dense", "int4", "fp8", "equal pieces", "scales for whole rows"],
)
def test_sums_in_pieces_have_the_bias_once(plan_as, device, kind, overlaps, options):
    """Most have a short last piece. The backward pass knows nothing of either change."""
    problem = kind.random(device, 19, 2, 5, biased=True, **options)
    plan_as(overlaps, piece=256)
    out, configs = sanitized(problem)
    assert configs[1].piece == 256
    assert torch.equal(problem.check(problem.solve(["route_weights"]))["out"], out)


@pytest.mark.exhaustive
def test_fp8_blocks_that_would_stay_sorted_are_scattered_for_a_very_long_sum(device):
    problem = Fp8Problem.random(device, 60, 2, 3, hidden=128, inner=8320, biased=True)
    out, (_, second) = sanitized(problem)
    assert (second.rows, second.pieces, second.sorted_out) == (64, 3, False)
    problem.check({"out": out})


def test_a_route_is_rounded_once_however_its_sum_was_split(plan_as, device):
    """Its pieces are 256 and 1, whose sum bf16 rounds to 256. A route weight of 3 shows that."""
    plan_as(overlaps=False, piece=256)
    problem = Problem(torch.zeros(40, 1, dtype=torch.int32, device=device), 8, 8, 264)
    x, scales, gate_up, down = (array.zero_() for array in problem.arrays.values())
    x[:, 0], scales[:], down[..., :257] = 1, 3, 1
    gate_up[:, :264, 0], gate_up[:, 264:, 0] = 32, 1 / 32
    assert (problem.call(problem.ids, problem.arrays) == 3 * 256).all()


@pytest.mark.parametrize(
    ("sizes", "counts", "then"),
    [((256, 8, 1024, 256), range(5, 65), []), ((32, 8, 3584, 384), range(81, 129), [EVERY_BLOCK])],
)
def test_a_warm_up_finds_the_counts_in_between_that_overlap(sizes, counts, then):
    """With fewer tokens and with more, the GEMMs of the second have equal tiles and run apart."""
    own = four_bit_operation("int4", *sizes)
    plans = [own.plan(tokens, Machine.of(None)) for tokens in counts]
    shares = groupby(plan.gemms[0].config.share for plan in plans)
    assert [share for share, _ in shares] == [EVERY_BLOCK, ONE_HALF, *then]
    due = {launch.specialization for plan in plans for launch in plan.without_storage()}
    assert set(own.specializations(None, counts)) == due


@pytest.mark.parametrize(
    ("inner", "tokens", "share"),
    [(1280, 220, ONE_HALF), (1408, 220, EVERY_BLOCK), (1408, 4, ONE_HALF)],
)
def test_no_long_copy_of_scales_comes_between_the_halves(inner, tokens, share):
    """Short blocks need no copy."""
    plan = four_bit_operation("int4", 64, 6, 1024, inner).plan(tokens, Machine.of(None))
    assert plan.gemms[0].config.share == share
    assert any(name.startswith("padded") for name in plan.workspaces) == (share == EVERY_BLOCK)


def test_widened_weights_never_overlap():
    """All else says that they should: the GEMMs are short, and the second has few tiles."""
    own = four_bit_operation("mxfp4", 4, 2, 512, 1024)
    plans = [own.plan(tokens, Machine.of(None)) for tokens in (1400, 1401)]
    assert [plan.gemms[0].config.share for plan in plans] == [ONE_HALF, EVERY_BLOCK]
    assert [bool(plan.overlays) for plan in plans] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4", "int4"])
@pytest.mark.parametrize(
    "sizes", [(8, 2, 2880, 4096), (128, 8, 2048, 768), (128, 8, 4096, 256)], ids=str
)
def test_replays_with_new_inputs_never_read_the_last_ones_rows(plan_as, format, sizes):
    def randn(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5

    def run():
        return {"out": expert_layer(x, *stacks, MoeRouting(ids, experts), scales)}

    (experts, top_k, hidden, inner), tokens = sizes, 24
    rounded = (FOUR_BIT | {"fp8": Fp8Weights.quantize}).get(format, torch.clone)
    stacks = rounded(randn(experts, 2 * inner, hidden)), rounded(randn(experts, hidden, inner))
    x, scales = randn(tokens, hidden), randn(tokens, top_k)
    ids, graphs = torch.zeros(tokens, top_k, device="cuda", dtype=torch.int32), []
    for overlaps in (False, True):
        plan_as(overlaps, piece=1024 * (inner > 1024))
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, run()))
    for turn in range(300):
        x.normal_(), ids.random_(-(turn % 2), 1 + turn % experts)
        for graph, _ in graphs:
            graph.replay()
        assert_same_bits(*(outs for _, outs in graphs))
