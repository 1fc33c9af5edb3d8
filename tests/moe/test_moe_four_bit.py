"""MXFP4, int4 and NVFP4 weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from moe_problems import ACTIVATIONS, FOUR_BIT, FourBitProblem, assert_same_bits, dequantised, error

import tilekit
from tilekit import ArraySpec, TilekitError, moe
from tilekit.moe import Int4Weights, MoeInputMode, MoeRouting, Mxfp4Weights, Nvfp4Weights

MAIN = ["mxfp4", "int4", "nvfp4"]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def times_ones(weights, k, device, tokens):
    x = torch.ones(tokens, k, dtype=torch.bfloat16, device=device)
    routing = MoeRouting(torch.zeros(tokens, 1, dtype=torch.int32, device=device), 1)
    return moe.routed_grouped_matmul(x, weights, routing, MoeInputMode.TOKEN_ROWS)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.uint8, E8M0])
@pytest.mark.parametrize("rows", [5, 8], ids=["scales by bytes", "scales by words"])
def test_every_kind_of_e8m0_scale(device, dtype, rows):
    blocks = torch.full((1, rows, 1, 16), 0x22, dtype=torch.uint8, device=device)
    scales = torch.tensor([127, 126, 130, 0, 255, 1, 248, 127][:rows], dtype=torch.uint8)
    weights = Mxfp4Weights(blocks, scales.reshape(1, rows, 1).to(device).view(dtype))
    due = [32, 16, 256, 2.0**-122, np.nan, 2.0**-121, 2.0**126, 32][:rows]
    np.testing.assert_array_equal(times_ones(weights, 32, device, 1), due)
    np.testing.assert_array_equal(weights.dequantize().sum(2)[0].tolist(), due)


def test_the_order_of_nibbles(device):
    def tensor(values, dtype):
        return torch.tensor([[values]], dtype=dtype, device=device)

    for dtype in (torch.uint8, torch.int8):
        blocks = tensor([0xF1] + [0] * 15, torch.uint8).view(dtype)
        weights = Mxfp4Weights(blocks, tensor([127], torch.uint8))
        assert weights.dequantize()[0, 0, :3].tolist() == [0.5, -6, 0]
    weights = Int4Weights(tensor([0x76543210], torch.int32), tensor([1], torch.float64))
    assert weights.dequantize(torch.float16).flatten().tolist() == list(range(-8, 0))
    ones = tensor([0x99999999 - 2**32] * 32, torch.int32)
    assert times_ones(Int4Weights(ones, tensor([1, 2, 4, 8], torch.half)), 256, device, 1) == [960]


@pytest.mark.parametrize("format", MAIN)
def test_a_decoding_step_reads_every_code_in_every_nibble(recorder, device, format):
    """Each token picks a column of the down projection. The last one's route is inactive."""
    recorder.interprets = True
    identity = torch.eye(32, dtype=torch.bfloat16, device=device)
    values, *scales = vars(stack := FOUR_BIT[format](identity[None])).values()
    codes = (torch.arange(32)[:, None] + 3 * torch.arange(32)) % 16
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(device, torch.uint8)
    down = type(stack)(packed.view(values.dtype).reshape(values.shape), *scales)
    routing = MoeRouting((torch.arange(32, device=device) // 31)[:, None], 1)
    recorder.take()
    args = identity, identity[None], down, routing, torch.ones(32, 1, device=device)
    out = moe.expert_layer(*args, activation=ACTIVATIONS["relu2"])
    assert "grouped_gemm" not in [launch.key.kernel for launch in recorder.take()]
    assert torch.equal(out[:31], dequantised(down)[0].T[:31].to(out)) and not out[31].any()


@pytest.mark.parametrize("tokens", [1, 40])
def test_gates_and_ups_have_their_own_global_scales(device, tokens):
    def stack(rows, *global_scales):
        values = torch.full((1, rows, 8), 0x22, dtype=torch.uint8, device=device)
        scales = torch.ones(1, rows, 1, device=device).to(E4M3)
        return Nvfp4Weights(values, scales, torch.tensor([global_scales], device=device))

    x = torch.ones(tokens, 16, dtype=torch.bfloat16, device=device)
    routing = MoeRouting(x[:, :1].int() * 0, 1)
    args = x, stack(32, 1.0, 4.0), stack(16, 1 / 16), routing, x[:, :1].float()
    assert (moe.expert_layer(*args) == 1024).all()
    with pytest.raises(TilekitError, match="global_scales.*interleaved"):
        moe.expert_layer(*args, activation=ACTIVATIONS["gpt_oss"])


@pytest.mark.parametrize("format", FOUR_BIT)
def test_dequantize_is_exact_and_quantize_rounds_to_the_nearest(device, format):
    torch.manual_seed(0)
    weights = (torch.randn(2, 18, 384) * torch.rand(2, 18, 1) / 8).to(device, torch.bfloat16)
    weights[0, 3] = 0
    stack = FOUR_BIT[format](weights.mT.contiguous().mT if format == "nvfp4" else weights)
    exact = dequantised(stack)
    torch.testing.assert_close(stack.dequantize("float32").cpu(), exact.float(), rtol=2e-7, atol=0)
    if "," not in format and "halves" not in format:
        values, *scales = vars(stack).values()
        every_code = torch.arange(16, dtype=torch.uint8, device=device) * 0x11
        others = (torch.full_like(values.view(torch.uint8), code) for code in every_code)
        grids = [dequantised(type(stack)(own.view(values.dtype), *scales)) for own in others]
        nearest = (torch.stack(grids) - weights.cpu()).abs().amin(0)
        assert ((exact - weights.cpu()).abs() <= nearest * (1 + 1e-5)).all()
        assert error(exact, weights) < 0.135 and not exact[0, 3].any()


@pytest.mark.parametrize("format", MAIN)
def test_a_weight_that_is_not_finite_spoils_only_its_group(device, format):
    weights = torch.ones(1, 4, 64, dtype=torch.bfloat16, device=device)
    weights[0, 0, 0], weights[0, 1, 63] = torch.nan, -torch.inf
    is_finite = FOUR_BIT[format](weights).dequantize().isfinite()[0]
    assert not (is_finite[0, 0] or is_finite[1, 63])
    assert is_finite[2:].all() and is_finite[0, 32:].all() and is_finite[1, :32].all()


@pytest.mark.parametrize("format", FOUR_BIT)
def test_a_layer_and_its_gradients(device, format):
    problem = FourBitProblem.random(device, hidden=256, format=format, biased=True)
    problem.check(problem.solve())


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["mxfp4", "int4", "int4 by rows", "nvfp4 in halves"])
def test_the_gradients_of_few_routes_unpack_in_the_gemm(recorder, device, format):
    recorder.interprets = True
    problem = FourBitProblem.random(device, 20, 2, 16, hidden=256, format=format)
    recorder.take()
    problem.check(problem.solve(["input"]))
    assert "unpack_tiles" not in [launch.key.kernel for launch in recorder.take()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", MAIN)
def test_tall_blocks(recorder, device, format):
    recorder.interprets = True
    problem = FourBitProblem.random(device, 280, 1, 2, hidden=1056, inner=1056, format=format)
    problem.ids[:150], problem.ids[150:] = 0, 1
    recorder.take()
    problem.check(problem.solve(["route_weights"]))
    shares = [launch.key.constants.get("config.share") for launch in recorder.take()]
    assert shares.count("tall") >= 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("mxfp4", {"activation": ACTIVATIONS["gpt_oss"], "hidden": 96, "inner": 160}),
        ("mxfp4", {"tokens": 1, "hidden": 96, "inner": 160, "biased": True}),
        ("mxfp4", {"tokens": 1, "hidden": 4096, "inner": 32}),
        ("mxfp4", {"tokens": 70, "hidden": 288, "inner": 32, "dtype": torch.float16}),
        ("int4", {"tokens": 130, "inner": 96, "dtype": torch.float16, "biased": True}),
        ("int4 by rows", {"hidden": 8, "inner": 24, "activation": ACTIVATIONS["relu2"]}),
        ("int4 by rows", {"tokens": 2, "hidden": 40, "inner": 24}),
        ("int4", {"tokens": 1, "activation": ACTIVATIONS["gpt_oss"], "dtype": torch.float16}),
        ("nvfp4", {"tokens": 300, "hidden": 48, "inner": 144}),
        ("nvfp4 in halves", {"tokens": 2, "hidden": 48, "inner": 80, "dtype": torch.float16}),
        ("nvfp4", {"mode": MoeInputMode.TOKEN_ROWS, "hidden": 80, "inner": 33}),
        ("int4", {"mode": MoeInputMode.ROUTED_ROWS, "hidden": 160, "inner": 7, "biased": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ragged_shapes_other_dtypes_and_activations(device, format, options):
    problem = FourBitProblem.random(device, format=format, **options)
    with tilekit.sanitize() if device == "cpu" else torch.no_grad():
        out = problem.call(problem.ids, problem.arrays)
    assert torch.equal(problem.check(problem.solve())["out"], out)


@pytest.mark.exhaustive
def test_either_projection_may_have_another_format(device):
    problem = FourBitProblem.random(device, inner=96)
    for name in list(problem.stacks):
        stack = problem.stacks.pop(name)
        problem.check(problem.solve(["input"]))
        problem.stacks[name] = stack


@pytest.mark.parametrize("format", MAIN)
def test_1023_experts_and_numpy_arrays(format):
    rng = np.random.default_rng(0)
    stack = FOUR_BIT[format](rng.standard_normal((1023, 2, 32), np.float32).astype(bfloat16))
    x, ids = np.ones((3, 32), bfloat16), np.array([[1022], [1023], [0]], np.int32)
    out = moe.routed_grouped_matmul(x, stack, MoeRouting(ids, 1023), MoeInputMode.TOKEN_ROWS)
    due = stack.dequantize(np.float32).sum(2)
    np.testing.assert_allclose(out.astype(float), [due[1022], [0, 0], due[0]], atol=0.08)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", MAIN)
def test_compiled_it_gives_the_same_bits(device, format):
    problem = FourBitProblem.random(device, hidden=256, format=format, biased=True)
    torch.compiler.reset()
    compiled = torch.compile(problem.call, backend="aot_eager", fullgraph=True)
    assert_same_bits(problem.solve(call=compiled), problem.solve())
    weights = problem.arrays["down_weights"]

    def round_trip(weights):
        return FOUR_BIT[format](weights).dequantize()

    again = torch.compile(round_trip, backend="aot_eager", fullgraph=True)(weights)
    assert torch.equal(again, round_trip(weights))
    assert round_trip(weights.to("meta")).shape == weights.shape


def test_the_weights_are_frozen():
    problem = FourBitProblem.random("cpu", format="int4")
    problem.stacks["down_weights"].scales.requires_grad_()
    with pytest.raises(TilekitError, match="`down_weights.scales` requires a gradient"):
        problem.solve()


def spec(dtype, *shape, **options):
    return ArraySpec(shape, dtype, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mxfp4Weights(spec("int32", 2, 4, 16), spec("uint8", 2, 4, 1)), "`blocks`.*uint8"),
        (lambda: Mxfp4Weights(spec("uint8", 2, 4, 24), spec("uint8", 2, 4, 1)), "multiple of 32"),
        (lambda: Mxfp4Weights(spec("uint8", 2, 4, 2, 8), spec("uint8", 2, 4, 1)), "32 weights"),
        (lambda: Mxfp4Weights(spec("uint8", 2, 4, 16), spec("float32", 2, 4, 1)), "scales.*dtype"),
        (
            lambda: Mxfp4Weights(spec("uint8", 2, 4, 16, alignment=2), spec("uint8", 2, 4, 1)),
            "align",
        ),
        (lambda: Mxfp4Weights(spec("uint8", 2, 4, 16, strides=(64, 1, 4)), None), "contiguous"),
        (lambda: Int4Weights(spec("int32", 2, 4, 24), spec("float16", 2, 4, 2)), "32, 64 or 128"),
        (lambda: Int4Weights(spec("int32", 2, 4, 24), spec("int32", 2, 4, 3)), "scales.*dtype"),
        (
            lambda: Nvfp4Weights(spec("uint8", 1, 2880, 8), spec(E4M3, 1, 2944, 1), spec("f4", 1)),
            r"scales` has shape \(1, 2944, 1\).*padded",
        ),
        (
            lambda: Nvfp4Weights(spec("uint8", 2, 3, 8), spec(E4M3, 2, 3, 1), spec("f4", 2, 2)),
            "global_scales",
        ),
        (lambda: Mxfp4Weights.quantize(spec("bfloat16", 1, 2, 48)), "multiple of 32"),
        (lambda: Int4Weights.quantize(spec("bfloat16", 1, 2, 96), 96), "`group`"),
        (lambda: Int4Weights.quantize(spec("float32", 1, 2, 32)), "dtype float32"),
        (lambda: Int4Weights.quantize(torch.ones(1, 2, 32).half()).dequantize("int8"), "`dtype`"),
        (lambda: times_ones(torch.ones(1, 2, 16).byte(), 32, "cpu", 1), r"Mxfp4Weights\(blocks"),
    ],
)
def test_other_shapes_and_dtypes_are_refused_by_name(make, message):
    with pytest.raises(TilekitError, match=message):
        make()


def test_the_i32_limits():
    def warm(experts, **options):
        weights = Int4Weights(
            spec("int32", experts, 8192, 1024), spec("float16", experts, 8192, 256)
        )
        routing = MoeRouting(spec("int32", 1, 1), experts)
        args = spec("float16", 1, 8192), weights, routing, MoeInputMode.TOKEN_ROWS
        return moe.warmup_routed_grouped_matmul(*args, **options)

    with pytest.raises(TilekitError, match="allow_large_weights"):
        warm(32)
    assert warm(1023, allow_large_weights=True)


@pytest.mark.gpu
def test_weights_and_scales_past_2_to_the_31():
    experts, n, k = 1023, 8192, 4224
    values = torch.zeros(experts, n, k // 2, dtype=torch.uint8, device="cuda")
    scales = torch.zeros(experts, n, k // 16, dtype=torch.uint8, device="cuda")
    values[-1], scales[-1] = 0x22, 0x38
    weights = Nvfp4Weights(values, scales.view(E4M3), torch.ones(experts, device="cuda"))
    x = torch.ones(1, k, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    routing = MoeRouting(torch.tensor([[1022]], device="cuda"), experts)
    out = moe.routed_grouped_matmul(
        x, weights, routing, MoeInputMode.TOKEN_ROWS, allow_large_weights=True
    )
    out.sum().backward()
    assert (out == k).all() and (x.grad == n).all()


def test_it_is_warmed_and_stored_in_a_manifest(device, tmp_path):
    problem = FourBitProblem.random(device, tokens=12, hidden=64, inner=32, format="nvfp4")
    gate_up, down = problem.stacks.values()
    moe.warmup_token_counts(12, 2, gate_up, down_weights=down, ids_dtype="int64")
    with tilekit.frozen():
        for tokens in (1, 5, 12):
            own = {name: array[:tokens] for name, array in problem.arrays.items()}
            assert problem.call(problem.ids[:tokens], own).isfinite().all()
    tilekit.save_manifest(tmp_path / "m.json")
    entries = tilekit.serving.manifest.read(tmp_path / "m.json")
    (entry,) = (
        e
        for e in entries
        if "'nvfp4'" in str(e) and "[4, 64, 32]" in str(e) and e["operation"] == "moe.layer"
    )
    assert tilekit.serving.manifest.calls(entry)[0][0] in tilekit.ops.operation.recorded


@pytest.mark.gpu
@settings(max_examples=10)
@given(
    st.sampled_from(MAIN),
    st.sampled_from([1, 3, 30, 60, 110, 400]),
    st.sampled_from([(32, 160), (416, 256)]),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_the_backends_agree(format, tokens, sizes, dtype):
    options = {"hidden": sizes[0], "inner": sizes[1], "format": format, "dtype": dtype}
    problem = FourBitProblem.random("cuda", tokens, **options)
    on_gpu = problem.call(problem.ids, problem.arrays)
    with tilekit.backend("reference"):
        on_cpu = problem.call(problem.ids, problem.arrays)
    assert error(on_gpu, on_cpu) < torch.finfo(dtype).eps / 4
    problem.check({"out": on_gpu})
