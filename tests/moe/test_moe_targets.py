"""Every shipped tile, compiled for every architecture and inspected."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import pytest
from moe_problems import four_bit_specs

import tilekit
from tilekit import ArraySpec
from tilekit.core.modes import TARGETS
from tilekit.inspection import inspect
from tilekit.moe import Activation, Fp8Weights, MoeRouting, warmup_topk_gating
from tilekit.moe.common.configs import Tiles
from tilekit.moe.formats.fp8_quantizer import scales_shape
from tilekit.moe.formats.fp8_rounding import FP8
from tilekit.moe.plans import grouped, passes, routing
from tilekit.moe.plans.call import LAYER, TOKEN_ROWS, Call, Operands
from tilekit.moe.routing import routes_of
from tilekit.moe.tiles import hopper, untuned
from tilekit.ops.plan import Machine

FAMILIES = ["sm_80", "sm_90", "sm_100", "sm_120"]
WITH_FP8 = [target for target in TARGETS if target not in ("sm_80", "sm_86", "sm_87", "sm_88")]
TOKENS = {16: 24, 32: 64, 64: 160, 128: 512}
"""By the rows of a block. The last count has tall blocks too."""
GROUPS = {"mxfp4": 32, "int4": 32, "nvfp4": 16}


def layer(
    tokens,
    hidden=2048,
    inner=2048,
    per=None,
    transposed=False,
    biased=False,
    experts=8,
    **activation,
):
    """`per` is the kind of FP8's scales, or a 4-bit format."""

    def stack(n, k):
        if per in GROUPS:
            return four_bit_specs(per, (experts, n, k), GROUPS[per])
        strides = (n * k, 1, n) if transposed else None
        values = ArraySpec((experts, n, k), FP8 if per else "bfloat16", strides=strides)
        scales = per and ArraySpec(scales_shape(values.shape, per), "float32")
        return Fp8Weights(values, scales) if per else values

    x, scales = ArraySpec((tokens, hidden), "bfloat16"), ArraySpec((tokens, 2), "float32")
    height = inner * (1 + activation.get("gated", True))
    first, last = (
        ArraySpec((experts, n), "bfloat16") if biased else None for n in (height, hidden)
    )
    operands = Operands(x, stack(height, hidden), first, scales, stack(hidden, inner), last)
    routes = routes_of(MoeRouting(ArraySpec((tokens, 2), "int32"), experts))
    return Call(LAYER, operands, routes, False, Activation(**activation))


def inspected(target, wanted, only=None):
    """The reports on the requests' launches, none of which spills or misses the tensor cores."""
    plans = [request.operation.plan(request.tokens, Machine.of(target)) for request in wanted]
    launches = {
        launch.arguments.key: launch
        for work in plans
        for launch in work.without_storage()[only or slice(None)]
    }

    def report_on(launch):
        with tilekit.backend("cuda", target=target):
            return inspect(launch)

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(report_on, launches.values()))
    for report in reports:
        assert not {"spill", "no-tensor-core"} & {a.kind for a in report.advice}, report.key
    return reports


def tiles_of(reports):
    gemms = (report.key.constants for report in reports if report.key.kernel == "grouped_gemm")
    fields = ({n[6:]: value for n, value in own.items() if n[:6] == "tiles."} for own in gemms)
    return {Tiles(**own) for own in fields}


def entries_used(reports, entries):
    """Each GEMM must have one of the entries, with a group of 1 if it is small and quantised."""
    used = set()
    for report in (report for report in reports if report.key.kernel == "grouped_gemm"):
        own, (tiles,) = report.key.constants, tiles_of([report])
        height = own["config.n"] * (2 if own.get("config.activation.gated") else 1)
        is_small = height <= 2048 and report.key.dtypes["weights"] != "bfloat16"
        found = {e for e in entries if tiles == (replace(e, group=1) if is_small else e)}
        assert found, report.key
        used |= found
    return used


def forward(**options):
    return [passes.check_forward(layer(tokens, **options)) for tokens in TOKENS.values()]


def assert_pipelined(reports):
    """Where tileiras gives up on overlapping the loads, shared memory has room for one step."""
    for report in reports:
        if (own := report.key.constants).get("tiles.depth"):
            step = (own["config.rows"] + own["tiles.columns"]) * own["tiles.depth"]
            assert report.shared_bytes > 2 * step * (2 if "x_scales" in own else 1), report.key


def test_hoppers_tiles():
    others = layer(2, inner=8192), layer(TOKENS[16], inner=1152), layer(TOKENS[64], 8192, 8192)
    reports = inspected("sm_90", [*forward(), *map(passes.check_forward, others)])
    kinds = "", ", gathered", ", few blocks", ", few blocks, gathered", ", after halves"
    tables = [hopper.GEMM[f"dense{kind}"] for kind in kinds]
    assert tiles_of(reports) == {own for table in tables for own in table.values()}
    assert_pipelined(reports)


@pytest.mark.exhaustive
def test_hoppers_tiles_where_gathered_rows_are_scattered_again():
    call, ungated = layer(TOKENS[128]), layer(TOKENS[128], gated=False)
    matmul = call._replace(kind=TOKEN_ROWS)
    wanted = [passes.check_forward(matmul), passes.check_forward(ungated, None, True)]
    reports = inspected("sm_90", wanted, slice(1))
    assert tiles_of(reports) == set(hopper.GEMM["dense, gathered, scattered"].values())
    reports += inspected("sm_90", [passes.check_forward(call, None, True)], slice(1))
    assert_pipelined(reports)


@pytest.mark.exhaustive
def test_hoppers_tiles_for_sorted_rows():
    rows, weights = ArraySpec((32768, 2048), "bfloat16"), ArraySpec((8, 512, 2048), "bfloat16")
    call = grouped.Call(rows, weights, ArraySpec(8, "int32"), False)
    back = grouped.check_backward(call, ArraySpec((32768, 512), "bfloat16"), True)
    reports = inspected("sm_90", [grouped.check(call), back], slice(1, None))
    tables = [hopper.GEMM[f"dense, contiguous{kind}"] for kind in ("", ", short k")]
    assert tiles_of(reports) == {own for table in tables for own in table.values()}
    assert reports[-1].key.constants["config.tiles.columns"] == hopper.LONG_WEIGHT_GRADIENT.columns
    assert reports[-1].blocks_per_multiprocessor >= hopper.LONG_WEIGHT_GRADIENT.occupancy
    assert_pipelined(reports)


@pytest.mark.parametrize("experts", [64, 1023])
@pytest.mark.exhaustive
def test_listing_the_runs_of_sorted_rows_spills_nothing(experts):
    rows, weights = ArraySpec((9000, 256), "bfloat16"), ArraySpec((experts, 256, 256), "bfloat16")
    call = grouped.Call(rows, weights, ArraySpec(experts, "int32"), False)
    reports = inspected("sm_90", [grouped.check_backward(call, rows, False)])
    assert [report.key.kernel for report in reports] == ["cut_into_blocks", "weight_gradient"]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.exhaustive
def test_hoppers_tiles_for_transposed_weights(interleaved):
    options = {"transposed": True, "biased": True, "interleaved": interleaved}
    table = hopper.GEMM[f"dense, transposed, {'' if interleaved else 'gated, not '}interleaved"]
    assert tiles_of(inspected("sm_90", forward(**options))) >= set(table.values())


@pytest.mark.parametrize("per", ["block", "channel"])
@pytest.mark.exhaustive
def test_hoppers_fp8_tiles(per):
    others = [layer(TOKENS[16], inner=k, per=per) for k in (1024, 1152, 2176)]
    others.append(layer(TOKENS[64], inner=256, per=per, experts=128))
    others.append(layer(TOKENS[64], inner=8320, per=per))
    others.append(layer(TOKENS[128], inner=512, per=per))
    reports = inspected("sm_90", forward(per=per))
    narrow = (layer(TOKENS[rows], 2048, 512, per) for rows in (64, 128))
    reports += inspected("sm_90", map(passes.check_forward, narrow), slice(2))
    reports += inspected("sm_90", map(passes.check_forward, others), slice(-2, -1))
    rounding = layer(8192, per=per, biased=True)
    wanted = [passes.check_forward(rounding, None, trains) for trains in (False, True)]
    reports += inspected("sm_90", wanted, slice(1, 2))
    assert reports[-1].key.constants["config.rounds_out_from"] == "bfloat16"
    exceptions = {} if per == "block" else hopper.GEMM["fp8 input, not scaled along k"]
    gated = [", gated, scaled along k"] * (per == "block")
    after_halves = (f", after halves{k}" for k in ("", ", tiny k", ", long k"))
    kinds = "", ", gathered", ", short k", ", very short k", ", in pieces", *after_halves, *gated
    tables = [hopper.GEMM[f"fp8 input{kind}"] | exceptions for kind in kinds]
    due = {own for table in tables for own in table.values()}
    assert entries_used(reports, due) == due
    assert_pipelined(reports)


@pytest.mark.parametrize("per", ["block", "channel"])
@pytest.mark.exhaustive
def test_hoppers_fp8_decoding_with_twice_the_threads(per):
    calls = layer(1, 4096, 4096, per, biased=True), layer(1, 6144, 8192, per, interleaved=True)
    wanted = [passes.check_forward(own, None, trains) for own in calls for trains in (False, True)]
    threads = {(own.key.kernel, own.threads) for own in inspected("sm_90", wanted)}
    assert threads == {("project_and_activate", 256), ("project_and_sum", 128)}


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "sm_90"])
@pytest.mark.exhaustive
def test_the_untuned_tiles(target):
    first_gemm = None if target in FAMILIES else slice(1)
    assert tiles_of(inspected(target, forward(), first_gemm)) == set(untuned.GEMM["dense"].values())
    if target in WITH_FP8:
        reports = inspected(target, forward(per="block"), first_gemm and slice(1, 2))
        due = set(untuned.GEMM["fp8 input"].values())
        assert entries_used(reports, due) == due


@pytest.mark.exhaustive
def test_hoppers_4_bit_tiles():
    """Long rows have the most scales, which may leave too little shared memory."""
    wanted = [
        passes.check_forward(layer(*own))
        for own in [
            (TOKENS[16], 7168, 4096, "int4"),
            (TOKENS[16], 7168, 256, "mxfp4"),
            (TOKENS[16], 2048, 2048, "nvfp4"),
            (TOKENS[16], 7168, 512, "int4"),
            (TOKENS[16], 4096, 4096, "mxfp4"),
            (TOKENS[32], 5120, 2048, "int4"),
            (TOKENS[32], 2048, 2880, "mxfp4"),
            (TOKENS[64], 5120, 2880, "int4"),
            (TOKENS[64], 2048, 2048, "mxfp4"),
            (TOKENS[64], 2048, 512, "nvfp4"),
            (TOKENS[128], 2880, 2880, "nvfp4"),
            (TOKENS[128], 512, 512, "mxfp4"),
            (TOKENS[128], 512, 512, "nvfp4"),
            (TOKENS[128], 512, 256, "int4"),
            (TOKENS[128], 6144, 384, "mxfp4"),
        ]
    ]
    biased = layer(TOKENS[32], 7168, 256, "int4", biased=True)
    reports = inspected("sm_90", wanted)
    reports += inspected("sm_90", [passes.check_forward(biased)], slice(-2, -1))
    shrinking = layer(TOKENS[128], 1024, 256, "mxfp4")
    reports += inspected("sm_90", [passes.check_forward(shrinking)], slice(1, 2))
    tables = (own for when, own in hopper.GEMM.items() if when.startswith(("4-bit", "nvfp4")))
    due = {tiles for own in tables for tiles in own.values()}
    assert entries_used(reports, due) == due
    for report in reports:
        assert report.blocks_per_multiprocessor >= report.key.constants.get("tiles.occupancy", 1)
    assert_pipelined(own for own in reports if own.key.constants.get("tiles.warps") == 8)


@pytest.mark.parametrize(("target", "format"), list(zip(TARGETS, cycle(GROUPS))))
@pytest.mark.exhaustive
def test_4_bit_weights_on_every_architecture(target, format):
    def requests(*counts):
        return [passes.check_forward(layer(tokens, 1056, 512, format)) for tokens in counts]

    if target != "sm_90":
        reports = inspected(target, requests(160, *[512] * (target in FAMILIES)), slice(-2, -1))
        assert entries_used(reports, untuned.GEMM["4-bit weights"].values())
    if target in FAMILIES:
        call, kept = layer(12, 1056, 512, format), ArraySpec((24, 1024), "bfloat16")
        back = passes.check_backward(call, call.operands.input, kept, [True] + [False] * 5)
        reports = inspected(target, requests(1)) + inspected(target, requests(4096), slice(1))
        reports += inspected(target, requests(24), slice(3)) + inspected(
            target, [back], slice(1, 2)
        )
        kernels = {"project_and_activate", "order_in_planes", "pad_scales", "unpack_tiles"}
        assert kernels | {"project_and_sum"} < {report.key.kernel for report in reports}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.exhaustive
def test_the_tiles_for_odd_layouts(target):
    wanted = [passes.check_forward(layer(tokens, 65, 33)) for tokens in (24, 512)]
    if target in WITH_FP8:
        wanted.append(passes.check_forward(layer(512, per="block", transposed=True)))
    widened = untuned.ODD_LAYOUTS["fp8 weights, not fp8 input"][128]
    due = {untuned.RAGGED, *[widened] * (target in WITH_FP8)}
    assert entries_used(inspected(target, wanted, slice(1)), due) == due


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.exhaustive
def test_decoding_gating_and_a_training_step(target):
    call = layer(3, 256, 128, transposed=True, biased=True)
    kept = ArraySpec((6, 256), "bfloat16")
    wanted = [
        passes.check_forward(call, None, True),
        passes.check_backward(call, call.operands.input, kept, [True] * 6),
        routing.check(ArraySpec((500, 2), "int32"), 8),
        passes.check_forward(layer(1)),
        *[passes.check_forward(layer(1, 4096, 14336, "int4"))] * (target == "sm_90"),
        *[passes.check_forward(layer(1, per="block"))] * (target in WITH_FP8),
    ]
    kernels = {report.key.kernel for report in inspected(target, wanted)}
    assert {"weight_gradient", "project_and_activate", "project_and_sum"} <= kernels
    with tilekit.backend("cuda", target=target):
        assert len(warmup_topk_gating(ArraySpec((3, 8), "float32"), 2, backward=True)) == 2
