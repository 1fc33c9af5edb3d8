"""tilekit.exact_mma: sums worked out on paper, its options, and what an H200 gave."""

import tracemalloc

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import float8_e4m3fn

import tilekit
from hardware import products, record_products
from hardware.products import Kernel
from tilekit.errors import ArgumentError
from tilekit.launcher import describe
from tilekit.testing import assert_backends_agree, recordings

FP8 = "float8_e4m3fn"
RECORDED = record_products.load(record_products.RECORDING)


@pytest.mark.parametrize("dtype", sorted({kernel.dtype for kernel in RECORDED}))
@pytest.mark.exhaustive
def test_the_recorded_products(dtype):
    differing = []
    for kernel in (kernel for kernel in RECORDED if kernel.dtype == dtype):
        built = kernel.build()
        for values, seed, digest in RECORDED[kernel]:
            arguments = products.inputs(kernel, values, seed)
            result, is_modelled = products.run(built, arguments, "reference")
            if not is_modelled or products.digest(result) != digest:
                differing.append((kernel, values, seed))
    assert not differing


def test_the_recording_is_large_and_compact():
    assert sum(map(len, RECORDED.values())) > 1000
    assert record_products.RECORDING.stat().st_size < 50_000


def dot(kernel, x, y, acc):
    """The product of two vectors, as the first element of a tile's."""
    arguments = products.inputs(kernel, "normal", 0)
    a, b, _, _, c = arguments[:5]
    a[0], b[:, 0], c[0, 0] = 0, 0, acc
    a[0, : len(x)], b[: len(y), 0] = x, y
    result, is_modelled = products.run(kernel.build(), arguments, "reference")
    assert is_modelled
    return result[0]


def test_each_term_is_cut_25_bits_below_the_largest_and_the_sum_is_truncated():
    kernel = Kernel("float16", "float32", 0, 64, 64, 16)
    assert dot(kernel, [2.0**-12] * 4, [2.0**-13] * 4, 1) == 1 + 2.0**-23
    assert dot(kernel, [2.0**-12] * 3, [2.0**-13] * 3, 1) == 1
    assert dot(kernel, [2.0**-13] * 16, [2.0**-13] * 16, 1) == 1


def test_fp8_keeps_13_bits_and_only_fast_accumulation_loses_small_terms_to_the_accumulator():
    usual = Kernel(FP8, "float32", 0, 64, 64, 32)
    fast, ones = usual._replace(fast=True), [1] * 32
    assert dot(usual, ones, ones, 2**14) == 2**14 + 32
    assert dot(fast, ones, ones, 2**14) == 2**14
    assert dot(fast, ones, ones, 2**13) == 2**13 + 32
    assert dot(fast._replace(m=32), ones, ones, 2**14) == 2**14 + 32  # it is widened to float16


def test_integers_saturate_on_tensor_cores_and_wrap_without():
    large, top = Kernel("int8", "int32", 0, 64, 64, 32), 2**31 - 1
    assert dot(large, [2], [1], top) == top
    assert dot(large._replace(m=16, n=16), [2], [1], top) == -top


def test_the_number_of_warps_decides_whether_a_tile_fills_the_tensor_cores():
    kernel, ones = Kernel(FP8, "float32", 0, 64, 8, 32, fast=True), [1] * 32
    assert dot(kernel, ones, ones, 2**14) == 2**14
    for warps in (2, 8):
        assert dot(kernel._replace(warps=warps), ones, ones, 2**14) == 2**14 + 32


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (Kernel("float32", "float32", 0, 8, 8, 32), "may or may not round each product"),
        (Kernel(FP8, "float32", 0, 64, 64, 32, ctas=2), "divides it among `num_ctas`"),
        (Kernel("tfloat32", "float32", 0, 64, 64, 4), "half of the rows wrong"),
        (Kernel(FP8, "float32", 0, 64, 64, 2048), "may not fit shared memory"),
    ],
)
def test_what_cannot_be_modelled_is_named_with_its_line(kernel, reason):
    arguments = products.inputs(kernel, "normal", 0)
    expected = rf"(?s)cannot promise.*{reason}.*ct\.mma"
    with tilekit.exact_mma("sm_90"), pytest.warns(RuntimeWarning, match=expected):
        kernel.build()[products.BLOCKS](*arguments)


def test_a_small_tile_is_in_doubt_only_if_a_product_is_inexact():
    kernel = Kernel("bfloat16", "float32", 0, 8, 8, 32)
    for values, is_modelled in (("normal", True), ("any", False), ("normal", True)):
        arguments = products.inputs(kernel, values, 0)
        assert products.run(kernel.build(), arguments, "reference")[1] == is_modelled


def test_a_scaled_product_says_that_hopper_has_none():
    @tilekit.tile_kernel
    def scaled(out):
        x = ct.ones((32, 32), ct.float32).astype(ct.float8_e4m3fn)
        scale = ct.ones((32, 1), ct.float32).astype(
            ct.float8_e8m0fnu, rounding_mode=ct.RoundingMode.RZ
        )
        ct.store(
            out,
            (0, 0),
            ct.mma_scaled(x, scale, x, scale.transpose(), ct.zeros((32, 32), ct.float32)),
        )

    with tilekit.exact_mma("sm_90"), pytest.warns(RuntimeWarning, match="sm_90 has no scaled mma"):
        scaled[1](out := np.zeros((32, 32), np.float32))
    assert (out == 32).all()


def test_other_architectures_are_refused_by_name():
    with pytest.raises(ArgumentError, match="`architecture` is 'sm_100'.*not been measured.*sm_90"):
        tilekit.exact_mma("sm_100")
    kernel = Kernel("float16", "float32", 0, 16, 16, 16)
    arguments = products.inputs(kernel, "normal", 0)
    with (
        tilekit.backend("reference", target="sm_80"),
        tilekit.exact_mma("sm_90"),
        pytest.raises(ArgumentError, match="`target` is sm_80"),
    ):
        kernel.build()[1](*arguments)
    assert not arguments[5].any()


def test_it_holds_for_its_block_alone_and_under_the_sanitizer():
    kernel = Kernel(FP8, "float32", 0, 64, 64, 128, fast=True)
    built, arguments = kernel.build(), products.inputs(kernel, "positive", 0)
    a, b, _, _, c, out, *_ = arguments
    exact, _ = products.run(built, arguments, "reference")
    with tilekit.sanitize():
        assert (products.run(built, arguments, "reference")[0] == exact).all()
    built[products.BLOCKS](*arguments)
    np.testing.assert_allclose(out, a.astype(float) @ b.astype(float) + c, rtol=1e-6)
    assert (exact[: out.size] < out.ravel() * (1 - 1e-5)).all()


def test_one_large_product_takes_little_memory():
    kernel = Kernel("bfloat16", "float32", 0, 256, 256, 256)
    built, arguments = kernel.build(), products.inputs(kernel, "normal", 0)
    built[1].warmup(*arguments)
    tracemalloc.start()
    products.run(built, arguments, "reference")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@tilekit.tile_kernel
def add_ones(x, out):
    tile = ct.load(x, (0, 0), (64, 64))
    ct.store(
        out, (0, 0), ct.mma(tile, tile, ct.full((64, 64), 2.0**14, ct.float32), use_fast_acc=True)
    )


def test_a_disagreement_over_fp8_suggests_it(tmp_path):
    if (gpu := tilekit.gpu_status()) and gpu.architecture != "sm_90":
        pytest.skip(f"It would be compared with this {gpu.architecture}, and not the recording.")
    x, out = np.ones((64, 64), float8_e4m3fn), np.zeros((64, 64), np.float32)
    launcher, recording = add_ones[1], tmp_path / "ones.npz"
    identity = recordings.identity((1, 1, 1), describe(launcher, (x, out), {}).arguments)
    recordings.save(recording, identity, {"x": x, "out": out}, {"x": x, "out": out + 2**14})
    with pytest.raises(AssertionError, match=r'(?s)FP8 mma.*tilekit.exact_mma\("sm_90"\)'):
        assert_backends_agree(add_ones, 1, x, out, recording=recording)
    with tilekit.exact_mma("sm_90"):
        assert_backends_agree(add_ones, 1, x, out, rtol=0, atol=0, recording=recording)


PROGRAM = """
    import threading
    import cuda.tile as ct, torch

    @ct.kernel
    def add_ones(out):
        ones = ct.ones((64, 64), ct.float32).astype(ct.float8_e4m3fn)
        acc = ct.full((64, 64), 2.0**14, ct.float32)
        ct.store(out, (0, 0), ct.mma(ones, ones, acc, use_fast_acc=True))

    def test_it():
        out, stream = torch.zeros(64, 64, device="cuda"), torch.cuda.current_stream()
        thread = threading.Thread(target=ct.launch, args=(stream, (1,), add_ones, (out,)))
        thread.start()
        thread.join()
        assert torch.cuda.get_device_capability() == (9, 0) and (out == 2**14).all()

    if __name__ == "__main__":
        test_it()
"""


@pytest.mark.exhaustive
def test_the_option_of_tilekit_run(python):
    python("-m", "tilekit", "run", "--exact-mma", "sm_90", "script.py", script=PROGRAM)
    for options, message in [
        (["sm_80"], "--exact-mma is 'sm_80', whose tensor cores have not been measured"),
        (["sm_90", "--target", "sm_100"], "--exact-mma is sm_90, and the target is sm_100"),
    ]:
        result = python("-m", "tilekit", "run", "--exact-mma", *options, "script.py", check=False)
        assert result.returncode == 2 and message in result.stderr


def test_the_option_of_pytest(python):
    options = "-p", "pytest_tilekit", "--tilekit-cpu", "--tilekit-exact-mma=sm_90"
    assert "1 passed" in python("-m", "pytest", *options, "script.py", script=PROGRAM).stdout


@pytest.mark.gpu
@given(products.kernels(), st.sampled_from(products.VALUES), st.integers(0, 99))
def test_generated_products_live(kernel, values, seed):
    if (architecture := tilekit.gpu_status().architecture) != "sm_90":
        pytest.skip(f"exact_mma follows sm_90, and this GPU is {architecture}.")
    built, arguments = kernel.build(), products.inputs(kernel, values, seed)
    ours, is_modelled = products.run(built, arguments, "reference")
    theirs, _ = products.run(built, arguments, "cuda")
    assert not is_modelled or products.digest(ours) == products.digest(theirs)
