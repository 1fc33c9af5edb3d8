"""assert_matches, and the operands that it is usually given."""

import cuda.tile as ct
import numpy as np
import pytest
import torch
from hypothesis import find, given, settings
from ml_dtypes import bfloat16

import recorded_driver
import tilekit
from planted_bugs import failure_of
from planted_functions import SUBJECTS, ZERO, linear, norm
from tilekit import SanitizerError, TilekitError
from tilekit.backends.cuda.status import GpuStatus
from tilekit.testing import assert_matches, strategies

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def drawn(strategy, count=100):
    found = []
    settings(max_examples=count)(given(strategy)(lambda value: found.append(value)))()
    return found


def test_named_axes_agree_and_each_operand_has_its_dtype_and_range():
    shapes = "m k", "2*n k", "3 m*2", "m in -1..n", ""
    dtypes = [torch.bfloat16, np.float32, torch.float16, torch.int64, "int8"]
    for a, b, c, ids, scalar in drawn(strategies.operands(*shapes, dtype=dtypes, k=[4, 72]), 40):
        assert a.shape[1] == b.shape[1] in (4, 72) and len(b) % 2 == 0
        assert (c.shape, ids.shape, scalar.shape) == ((3, 2 * len(a)), (len(a),), ())
        assert (a.dtype, b.dtype, ids.dtype, scalar.dtype) == (*dtypes[:2], torch.int64, np.int8)
        assert ids.min() >= -1 and ids.max() < len(b) // 2 and a.isfinite().all()


@pytest.mark.parametrize("dtype", [np.float32, torch.float16])
def test_the_draws_go_where_kernels_break(dtype):
    xs = [x for (x,) in drawn(strategies.operands("m n", dtype=dtype), 300)]
    keys = [tilekit.tile_kernel(idle)[1].key(x) for x in xs]
    assert {1, 63, 64, 65} <= {n for x in xs for n in x.shape} and max(len(x) for x in xs) > 1024
    assert {key.strides["x"]["constant"] for key in keys} >= {(None, 1), (1, None), (None, None)}
    hints = {
        (own["address"], own["shape"][1], own["strides"][0] > 1)
        for key in keys
        for own in [key.divisibility["x"]]
    }
    assert hints >= {(16, 16, True), (16, 1, True), (16, 1, False), (1, 1, False)}
    values = [np.asarray(x, np.float64) for x in xs if min(x.shape) > 4]
    assert min(v.std() for v in values) < 1e-3 and max(v.max() for v in values if v.min() < 0) > 89
    assert min(v.mean() for v in values) < -104


def idle(x):
    pass


def test_operands_shrink_to_a_small_plain_case():
    operands = strategies.operands("m k", "k", dtype=np.float32)
    a, _ = find(operands, lambda own: own[0].shape[1] > 20, settings=settings(max_examples=200))
    assert a.shape == (1, 31) and a.flags.c_contiguous and abs(a).max() < 5


@pytest.mark.parametrize(
    ("shapes", "options", "named"),
    [
        (["m+1"], {}, r"m\+1"),
        ([(2, 3)], {}, "not understood"),
        (["m"], {"k": 3}, "k"),
        (["m"], {"m": -1}, "`m`"),
        (["m"], {"dtype": [np.int8] * 2}, "one for each"),
        (["m"], {"dtype": complex}, "`dtype`"),
        (["m"], {"layouts": ["sparse"]}, "`layouts`"),
    ],
)
def test_a_mistake_in_the_operands_is_named(shapes, options, named):
    with pytest.raises(TilekitError, match=named):
        strategies.operands(*shapes, **{"dtype": np.float32} | options)


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_right_function_passes_and_its_first_bug_is_found(name):
    subject = SUBJECTS[name]
    assert failure_of(subject, torch.float16, "", examples=3) is None
    assert failure_of(subject, torch.float16, subject.bugs[0]) is not None


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_planted_bug_is_found(name, monkeypatch):
    monkeypatch.setattr("tilekit.testing.matching.gpu_status", lambda: GpuStatus(False))
    subject = SUBJECTS[name]
    assert [failure_of(subject, dtype, "") for dtype in DTYPES] == [None] * 3
    assert [bug for bug in subject.bugs if not failure_of(subject, torch.float32, bug)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpus_roundings_raise_no_alarm(name, dtype):
    assert failure_of(SUBJECTS[name], dtype, "", examples=5) is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_failure_names_all_that_is_needed_to_find_it(device):
    a, b = torch.ones(40, 48, device=device), torch.ones(48, 3, device=device).T
    with pytest.raises(AssertionError) as caught:
        assert_matches(linear, lambda a, b, bug: a @ b.T, a, b, bug="one configuration")
    for part in (
        "120 of 120 elements of the result",
        "element (0, 0): 32.0, where the reference has 48.0",
        "block (0, 0, 0) of kernel matmul_kernel",
        "ct.store(out, (m, n)",
        "`b`: float32 of shape (3, 48), strides (1, 3)",
        "matmul_kernel under Config(BM=64, BK=16)",
    ):
        assert part in str(caught.value)


@pytest.mark.gpu
def test_the_gpu_runs_it_too_with_gradients_on_its_own_tensors(recorder_on_gpu):
    subject, tensors = SUBJECTS["autograd Function"], torch.randn(2, 9, 70, device="cuda")
    assert_matches(subject.function, subject.reference, *tensors, gradients=True)
    kernels = [launch.key.kernel for launch in recorder_on_gpu.take()]
    assert kernels == ["swiglu_kernel", "swiglu_gradients_kernel"]


@pytest.fixture
def recorder_on_gpu(monkeypatch):
    return recorded_driver.install(monkeypatch, has_gpu=True)


@tilekit.tile_kernel
def accumulate(x, out, scale):
    own = ct.load(x, (0,), (64,), padding_mode=ZERO)
    ct.store(out, (0,), ct.load(out, (0,), (64,)) + (ct.cumsum(own, 0) * scale).astype(out.dtype))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, bfloat16])
def test_what_it_writes_is_compared_and_the_callers_arrays_are_left_alone(dtype):
    def function(x, *, out):
        accumulate[1](x, out, 0.1)

    def reference(x, *, out):
        out += (x.cumsum() * 0.1).astype(out.dtype)

    x, out = np.random.default_rng(0).standard_normal((2, 50)).astype(dtype)
    before = out.copy()
    assert_matches(function, reference, x, out=out)
    assert_matches(function, reference, x, out=x)
    assert (out == before).all()
    with pytest.raises(AssertionError, match="argument `out`"):
        assert_matches(function, lambda x, out: None, x, out=out)


def test_numpys_empty_memory_is_never_taken_for_a_result():
    def into(allocate, length):
        return lambda x: accumulate[1](x, (out := allocate(len(x)))[:length], 1.0) or out

    assert_matches(into(np.zeros, 9), np.cumsum, np.ones(9))
    with pytest.raises(SanitizerError, match="nobody wrote") as caught:
        assert_matches(into(lambda n: np.empty(n), 9), np.cumsum, np.ones(9))
    assert "`x`: float64 of shape (9,)" in caught.value.__notes__[0]
    with pytest.raises(AssertionError, match=r"element \(8,\)(.|\n)*No kernel wrote it"):
        assert_matches(into(np.zeros, 8), np.cumsum, np.ones(9))


def test_sums_may_cancel_and_a_given_tolerance_replaces_the_worked_out_one():
    a = torch.randn(8, 512, generator=torch.Generator().manual_seed(0)) * 1000
    a, b = torch.cat([a, -a.flip(1)], 1), torch.ones(3, 1024)
    assert_matches(linear, lambda a, b: a @ b.T, a, b)
    with pytest.raises(AssertionError):
        assert_matches(linear, lambda a, b: a @ b.T, a, b, atol=1e-9)
    call = norm, lambda x, w, bug: SUBJECTS["RMS norm"].reference(x, w), a, a[0]
    with pytest.raises(AssertionError, match="Rounding explains"):
        assert_matches(*call, bug="narrowing")
    assert_matches(*call, bug="narrowing", rtol=1e-3)


def test_a_result_in_too_narrow_a_dtype_or_of_another_form_is_refused():
    a = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    for function, message in (
        (lambda a: linear(a, a).half(), "Rounding explains"),
        (lambda a: linear(a, a)[1:], r"of shape \(4, 5\)"),
        (lambda a: (linear(a, a), a), "missing"),
    ):
        with pytest.raises(AssertionError, match=message):
            assert_matches(function, lambda a: a @ a.T, a)


def test_no_configuration_that_it_tries_reaches_a_manifest(tmp_path):
    kernel = tilekit.autotune([{"occupancy": 1}, {"occupancy": 2}])(tilekit.tile_kernel(idle))
    assert_matches(lambda x: kernel[1](x), lambda x: None, np.ones(3))
    assert tilekit.save_manifest(tmp_path / "m.json", [kernel]) == 0


def test_mistakes_are_named():
    with pytest.warns(RuntimeWarning, match="launched no cuTile kernel"):
        assert_matches(np.negative, np.negative, np.ones(3))
    for args, options, named in (
        ((abs, None, np.ones(3)), {}, "`reference`"),
        ((abs, abs, np.ones(3)), {"gradients": True}, "`gradients`"),
        ((abs, abs, np.ones(3)), {"rtol": -1}, "`rtol`"),
        ((abs, abs, tilekit.ArraySpec(3, "float32")), {}, "ArraySpec"),
        ((str, str, np.ones(3)), {}, "result is a str"),
    ):
        with pytest.raises(TilekitError, match=named):
            assert_matches(*args, **options)
