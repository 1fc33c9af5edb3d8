"""How the 4-bit GEMM goes through a block: its height, its order of columns and its scales."""

from dataclasses import replace

import pytest
import torch
from moe_problems import FOUR_BIT, FourBitProblem, dequantised, error

import tilekit
from tilekit.moe import Activation, Int4Weights, Mxfp4Weights, grouped_matmul
from tilekit.moe.tiles import stored
from tilekit.ops.plan import Machine

EXHAUSTIVE = pytest.mark.exhaustive


def launched(recorder, kernel):
    return [launch.key for launch in recorder.take() if launch.key.kernel == kernel]


def weights_seen(stack, k, device, dtype=torch.bfloat16):
    """As the GEMM unpacks them. Only expert 0 has rows, and they are an identity matrix."""
    rows = torch.eye(k, dtype=dtype, device=device)
    experts = len(stack.scales)
    ends = torch.full((experts,), len(rows), dtype=torch.int32, device=device)
    return grouped_matmul(rows, stack, ends).T.cpu()


def products(rows, stack, ends):
    pairs = zip(rows.cpu().double().tensor_split(ends), dequantised(stack), strict=False)
    return torch.cat([own @ matrix.T for own, matrix in pairs])


@pytest.mark.parametrize("experts", [16, 1], ids=["long period", "short period"])
def test_every_pair_of_codes_in_every_byte_of_a_word(device, experts):
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(64)).byte().repeat(experts, 1, 1)
    scales = (torch.arange(256 * 4) % 200 + 20).byte().reshape(256, 4).repeat(experts, 1, 1)
    stack = Mxfp4Weights(codes.to(device), scales.to(device))
    assert torch.equal(weights_seen(stack, 128, device).double(), dequantised(stack)[0])


@pytest.mark.parametrize(
    ("dtype", "exponents"), [(torch.bfloat16, (-126, 125)), (torch.float16, (-24, 13))], ids=str
)
def test_every_pair_of_int4_values_at_every_size_of_scale(device, dtype, exponents):
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(64)).byte().repeat(16, 1, 1)
    sizes = torch.linspace(*exponents, 256 * 4).floor().clamp(max=exponents[1] - 1).exp2()
    scales = (sizes * (1 + torch.arange(256 * 4) % 7 / 8)).reshape(256, 4).repeat(16, 1, 1)
    stack = Int4Weights(codes.view(torch.int32).to(device), scales.to(device, dtype))
    due = dequantised(stack)[0].to(dtype)
    assert due.isfinite().all() and torch.equal(weights_seen(stack, 128, device, dtype), due)


@pytest.mark.parametrize(
    ("format", "k", "offset", "piece"),
    [
        ("mxfp4", 160, 0, "uint8"),
        ("mxfp4", 192, 0, "uint16"),
        ("int4", 192, 0, "uint32"),
        ("nvfp4", 128, 0, "uint64"),
        ("int4", 256, 1, "uint16"),
        pytest.param("int4, float32 scales", 192, 0, "uint64", marks=EXHAUSTIVE),
    ],
)
def test_unaligned_scales_are_copied_in_the_widest_pieces(
    recorder, device, format, k, offset, piece
):
    recorder.interprets = True
    torch.manual_seed(0)
    weights = torch.randn(2, 40, k) * torch.rand(2, 40, k // 16).repeat_interleave(16, 2)
    values, scales, *others = vars(own := FOUR_BIT[format](weights.to(device).bfloat16())).values()
    moved = scales.new_empty(scales.numel() + offset)[offset:].view(scales.shape).copy_(scales)
    stack = type(own)(values, moved, *others)
    recorder.take()
    assert error(weights_seen(stack, k, device), dequantised(stack)[0]) < 2**-8
    assert [key.dtypes["scales"] for key in launched(recorder, "pad_scales")] == [piece]


@pytest.mark.parametrize(
    ("format", "k", "height", "is_copied"),
    [
        ("mxfp4", 96, 132, False),
        ("mxfp4", 1088, 38, False),
        ("int4", 1088, 37, False),
        ("int4 by 64", 320, 38, False),
        ("mxfp4", 96, 37, True),  # an expert's scales are no whole words
        pytest.param("int4 by 128", 384, 38, True, marks=EXHAUSTIVE),  # nor are a step's
        pytest.param("mxfp4", 32, 40, False, marks=EXHAUSTIVE),
        pytest.param("nvfp4", 208, 40, False, marks=EXHAUSTIVE),
        pytest.param("int4, float32 scales", 96, 37, False, marks=EXHAUSTIVE),
    ],
)
def test_short_blocks_read_unaligned_scales_in_place(
    recorder, device, format, k, height, is_copied
):
    """Row 2 has NaN scales, which follow the ends of those of row 1."""
    recorder.interprets = True
    torch.manual_seed(0)
    sizes = torch.rand(3, height, k // 16).repeat_interleave(16, 2)
    weights, rows = torch.randn(3, height, k) * sizes, torch.randn(21, k).to(device).bfloat16()
    weights[:, 2] = torch.nan
    stack, ends = FOUR_BIT[format](weights.to(device).bfloat16()), [9, 9, 21]
    recorder.take()
    out = grouped_matmul(rows, stack, torch.tensor(ends, dtype=torch.int32, device=device))
    assert bool(launched(recorder, "pad_scales")) == is_copied
    due, is_finite = products(rows, stack, ends), torch.arange(height) != 2
    assert out[:, 2].isnan().all() and error(out.cpu()[:, is_finite], due[:, is_finite]) < 2**-8


@pytest.mark.parametrize(
    ("format", "interleaved"), [("mxfp4", True), pytest.param("int4", False, marks=EXHAUSTIVE)]
)
def test_a_layer_reads_no_word_past_its_scales(device, format, interleaved):
    options = {"hidden": 1120, "inner": 96, "activation": Activation(interleaved=interleaved)}
    problem = FourBitProblem.random(device, 24, format=format, **options)
    plan = problem.plan(Machine.of("sm_90"))
    assert {spec.dtype for name, spec in plan.arrays.items() if ".scales" in name} == {"uint32"}
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    problem.check({"out": out})


@pytest.mark.parametrize(
    ("format", "rows", "options"),
    [
        ("mxfp4", 32, {}),
        ("int4", 64, {"inner": 96}),
        pytest.param("int4", 16, {"hidden": 384}, marks=EXHAUSTIVE),
        pytest.param("mxfp4", 64, {"inner": 2176}, marks=EXHAUSTIVE),
        pytest.param("int4", 128, {"hidden": 1056, "inner": 256}, marks=EXHAUSTIVE),
        pytest.param("nvfp4", 128, {"hidden": 1056, "inner": 1056}, marks=EXHAUSTIVE),
        pytest.param("int4 by 128", 128, {"hidden": 1152, "inner": 1152}, marks=EXHAUSTIVE),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_blocks_that_are_just_half_full_and_just_more(device, format, rows, options):
    counts = torch.tensor([rows // 2, rows // 2 + 1, 0, rows + 1, 1, 3])  # the last are inactive
    ids = torch.arange(6).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    problem = FourBitProblem(ids[:, None].to(device), 5, format=format, biased=True, **options)
    first, _ = problem.plan(Machine.of("sm_90")).gemms
    if rows <= 32:  # which only larger layers shrink, unless a choice is stored
        tiles = replace(first.tiles, shrinks=True, streams_scales=rows == 16)
        stored.keep(first.problem.key, tiles, "a GPU", "sm_90")
    first, _ = problem.plan(Machine.of("sm_90", None, "a GPU", stored.known())).gemms
    assert first.tiles.shrinks and first.config.rows == rows
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    assert torch.equal(problem.check(problem.solve(["input"]))["out"], out)


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("nvfp4", marks=EXHAUSTIVE)])
def test_blocks_that_are_just_three_quarters_full_and_just_more(device, format):
    ids = torch.arange(5).repeat_interleave(torch.tensor([96, 97, 65, 64, 70]))  # 70 are inactive
    problem = FourBitProblem(ids[:, None].to(device), 4, 1056, format=format, biased=True)
    assert problem.plan(Machine.of("sm_90")).gemms[0].tiles.by_quarters
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    problem.check({"out": out})


def test_sorted_rows_in_blocks_that_shrink(recorder, device):
    recorder.interprets = True
    torch.manual_seed(0)
    stack = FOUR_BIT["int4 by 64"](torch.randn(4, 72, 1088).to(device, torch.bfloat16))
    rows, ends = torch.randn(270, 1088).to(device, torch.bfloat16), [64, 129, 129, 260]
    recorder.take()
    out = grouped_matmul(rows, stack, torch.tensor(ends, dtype=torch.int32, device=device))
    assert launched(recorder, "grouped_gemm")[0].constants["tiles.shrinks"]
    assert error(out[:260], products(rows, stack, ends)) < 2**-8 and not out[260:].any()


@pytest.mark.parametrize("format", ["int4 by 64", "nvfp4"])
def test_full_blocks_with_tiles_that_are_narrower_than_a_period(format):
    """Other architectures have such tiles."""
    problem = FourBitProblem.random("cpu", 110, format=format)
    with tilekit.backend("reference", target="sm_120"):
        problem.check({"out": problem.call(problem.ids, problem.arrays)})
