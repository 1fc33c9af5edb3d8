"""Resources, advice and cost, with no GPU."""

import linecache

import cuda.tile as ct
import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilekit
from matmul import grid, matmul_kernel
from small_kernels import new_add, sum_list, vectors
from tilekit import ArraySpec, TilekitError, tile_kernel
from tilekit.compiler.resources import Resources
from tilekit.inspection.gpus import MULTIPROCESSORS
from tilekit.testing import assert_no_spills

SQUARE = ArraySpec((4096, 4096), bfloat16)


@pytest.fixture(autouse=True)
def hopper():
    with tilekit.backend("cuda", target="sm_90"):
        yield


def inspect(tile=(128, 128, 64), a=SQUARE, b=SQUARE, out=SQUARE, **options):
    return matmul_kernel.replace_hints(**options)[grid].inspect(a, b, out, *tile)


def only(report, kind):
    (advice,) = report.advice
    assert advice.kind == kind and str(advice) in str(report)
    return linecache.getline(advice.file, advice.line), advice.message


def test_a_well_tuned_kernel_gets_no_advice_and_does_not_become_warm():
    before, report = matmul_kernel.specializations, inspect((128, 256, 64), num_worker_warps=8)
    assert not report.advice and report.stack_bytes == 0 and report.cost is None
    assert 128 <= report.registers <= 255 and report.shared_bytes > 100_000
    assert report.blocks_per_multiprocessor == 1 and report.cubin.startswith(b"\x7fELF")
    assert matmul_kernel.specializations == before and "No advice" in str(report)
    assert report.tile_ir is None or "mmaf" in report.tile_ir


def test_a_spill():
    report = inspect((128, 256, 64))
    line, message = only(report, "spill")
    assert report.stack_bytes > 1000 and "ct.mma" in line and "num_worker_warps=8" in message


def test_the_assertion_fails_on_a_spill():
    assert_no_spills(matmul_kernel, grid, SQUARE, SQUARE, SQUARE, 64, 64, 64)
    with pytest.raises(AssertionError, match=r"(?s)spills on sm_90.*ct\.mma"):
        assert_no_spills(matmul_kernel, grid, SQUARE, SQUARE, SQUARE, 128, 256, 64)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"strides": (4097, 1)}, "axis 0 of `b` is 8194 bytes"),
        ({"alignment": 2}, "`b` does not start at a multiple of 16"),
        ({"strides": (8192, 2)}, "`b` has strides (8192, 2)"),
    ],
)
def test_a_load_that_misses_tma_names_its_argument(layout, cause):
    report = inspect((64, 128, 32), b=ArraySpec((4096, 4096), bfloat16, **layout))
    line, message = only(report, "no-tma")
    assert "ct.load(b" in line and cause in message


def test_an_mma_off_the_tensor_cores():
    single = ArraySpec((4096, 4096), "float32")
    for report, cure in [
        (inspect((64, 64, 16), single, single, single), "ct.tfloat32"),
        (inspect((16, 16, 16)), "too small"),
    ]:
        (advice,) = [advice for advice in report.advice if advice.kind == "no-tensor-core"]
        assert cure in advice.message and "ct.mma" in str(advice)


def test_a_grid_that_leaves_the_chip_idle():
    a, b, out = (ArraySpec(shape, bfloat16) for shape in ((256, 8192), (8192, 256), (256, 256)))
    line, message = only(inspect(a=a, b=b, out=out), "idle-grid")
    assert "ct.bid" in line and "4 block(s)" in message and "132" in message


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120"])
def test_other_targets(target):
    with tilekit.backend("cuda", target=target):
        report = inspect((64, 64, 32))
    assert report.target == target and report.blocks_per_multiprocessor >= 1 and report.registers


def test_no_target_and_no_gpu(python):
    script = """
        import cuda.tile as ct, tilekit
        @tilekit.tile_kernel
        def nothing(): pass
        nothing[1].inspect()
    """
    errors = python(script=script, check=False, CUDA_VISIBLE_DEVICES="").stderr
    assert 'tilekit.backend("cuda", target="sm_90")' in errors


def test_the_cost_of_a_ragged_matmul():
    a, b, out = (np.ones(shape, bfloat16) for shape in ((100, 64), (64, 72), (100, 72)))
    report = inspect((64, 64, 32), a, b, out)
    cost = report.cost
    assert (cost.bytes_read, cost.bytes_written) == (a.nbytes + b.nbytes, out.nbytes)
    assert [line[2:] for line in cost.lines] == [
        (0, 2 * a.nbytes, 0),
        (0, 2 * b.nbytes, 0),
        (2 * 128 * 128 * 64, 0, 0),
        (0, 0, out.nbytes),
    ]
    assert cost.lower_bound("A100") == pytest.approx((a.nbytes + b.nbytes + out.nbytes) / 2.039e12)
    assert (out == 1).all() and "a lower bound of" in str(report) and "H200" in str(report)
    with pytest.raises(TilekitError, match="`gpu` is 'TPU'"):
        cost.lower_bound("TPU")


def test_shared_elements_count_once():
    a, b, out = vectors()
    assert new_add()[2].inspect(a, a, out).cost.bytes_read == a.nbytes
    assert new_add()[1].inspect(a[:16], a[8:], out).cost.bytes_read == 24 * 4
    cost = sum_list[2].inspect([a, b[:5]], out).cost
    assert cost.bytes_written == out.nbytes and cost.flops == 2 * 2 * 16


def test_work_that_depends_on_data_even_of_the_same_launch():
    @tile_kernel
    def repeat(counts, ticket, x):
        for _ in range(ct.load(counts, (ct.atomic_add(ticket, 0, 1),), ())):
            ct.scatter(
                x, ct.arange(8, dtype=ct.int32), ct.gather(x, ct.arange(8, dtype=ct.int32)) * 2
            )

    ticket = np.zeros(1, np.int32)
    cost = repeat[3].inspect(np.int32([1, 20, 300]), ticket, np.ones(6, np.float32)).cost
    assert cost.flops == 321 * 8 and cost.bytes_written == 4 + 6 * 4 and not ticket.any()


@tile_kernel
def split_decode(q, k, out, steps, SPLIT: ct.Constant[str]):
    head, split = ct.bid(0), ct.bid(1)
    query, acc = ct.load(q, (head, 0), (16, 128)), ct.zeros((16, 64), ct.float32)
    first = split * steps if SPLIT == "by range" else 0
    for step in range(first, first + steps):
        at = step + split * steps if SPLIT == "by index" else step
        keys = ct.load(k, (head, at, 0), (1, 64, 128)).reshape((64, 128))
        acc = ct.mma(query, keys.transpose(), acc)
    ct.store(out, (head, split), acc)


@pytest.mark.parametrize(
    ("split", "rereads"), [("by range", 0), ("by index", 0), ("not at all", 1)]
)
def test_blocks_that_divide_a_loop_do_not_read_it_again(split, rereads):
    q, k = ArraySpec((128, 128), bfloat16), ArraySpec((8, 32768, 128), bfloat16)
    report = split_decode[8, 32].inspect(q, k, ArraySpec((128, 2048), "float32"), 16, split)
    assert [advice.kind for advice in report.advice].count("small-tile") == rereads


@pytest.mark.parametrize(
    ("target", "shared_kib", "blocks"),
    [("sm_80", 41, 3), ("sm_86", 20, 4), ("sm_89", 20, 4), ("sm_90", 57, 4), ("sm_120", 20, 5)],
)
def test_older_gpus_reserve_shared_memory_that_a_cubin_does_not_count(target, shared_kib, blocks):
    kernel = Resources(registers=32, stack_bytes=0, shared_bytes=shared_kib * 1024, threads=128)
    assert MULTIPROCESSORS[target].blocks_that_fit(kernel) == blocks


@pytest.mark.parametrize(
    ("gpu", "sums", "teraflops"),
    [
        ("RTX 4090", ct.float32, 165.2),
        ("RTX 4090", ct.float16, 330.3),
        ("RTX 5090", ct.float32, 209.5),
        ("L40S", ct.float32, 362),
    ],
)
def test_geforce_cards_add_in_float32_at_half_their_rate(gpu, sums, teraflops):
    @tile_kernel
    def powers(a, SUMS: ct.Constant):
        tile, total = ct.load(a, (0, 0), (64, 64)), ct.zeros((64, 64), SUMS)
        for _ in range(200):
            total = ct.mma(tile, tile, total)
        ct.store(a, (0, 0), total.astype(a.dtype))

    cost = powers[1].inspect(np.zeros((64, 64), np.float16), sums).cost
    assert cost.flops / cost.lower_bound(gpu) / 1e12 == pytest.approx(teraflops, rel=0.02)
