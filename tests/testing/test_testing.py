"""tilekit.testing and the pytest plugin."""

from unittest import SkipTest

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import tilekit
from small_kernels import STORED, copy2d, new_add, vectors
from tilekit import TilekitError, tile_kernel
from tilekit.testing import assert_backends_agree, assert_order_independent, strategies

RECORDING = STORED / "recording-v1.npz"
without_gpu = pytest.mark.skipif(bool(tilekit.gpu_status()), reason="a GPU is present")


@tile_kernel
def off_by_one(a, b, out, TILE: ct.Constant[int] = 16):
    index = ct.bid(0) * TILE + ct.arange(TILE, dtype=ct.int32)
    ct.scatter(out, index, ct.gather(a, index) + ct.gather(b, index) + (index == 21))


@without_gpu
def test_without_a_gpu_or_a_recording_it_skips(tmp_path):
    for recording in (None, tmp_path / "missing.npz"):
        with pytest.raises(SkipTest, match="not compared.*No GPU"):
            assert_backends_agree(new_add(), 2, *vectors(), recording=recording)


@without_gpu
def test_a_recording_is_replayed():
    a, b, out = vectors()
    assert_backends_agree(new_add(), 2, a, b, out, recording=RECORDING)
    assert not out.any()
    worst = (
        r"(?s)1 of 32 elements of `out`.*element \(21,\): 64.0.*63.0.*block \(1, 0, 0\).*ct.scatter"
    )
    with pytest.raises(AssertionError, match=worst):
        assert_backends_agree(off_by_one, 2, a, b, out, recording=RECORDING)
    assert_backends_agree(off_by_one, 2, a, b, out, recording=RECORDING, atol=1)
    with pytest.raises(TilekitError, match="other arguments"):
        assert_backends_agree(new_add(), 2, a + 1, b, out, recording=RECORDING)


@pytest.mark.gpu
def test_with_a_gpu_it_compares_and_records(tmp_path):
    @tile_kernel
    def careless(x, out):
        ct.store(out, (0,), ct.sum(ct.load(x, (0,), (8,))))

    a, b, out = vectors()
    assert_backends_agree(new_add(), 2, a, tilekit.to_host(b), out, recording=tmp_path / "r.npz")
    assert_backends_agree(new_add(), 2, *map(tilekit.to_device, (a, b, out)))
    assert np.load(tmp_path / "r.npz")["arr_0"].tobytes() == (a + b).tobytes()
    with pytest.raises(AssertionError, match="nan on the reference backend"):
        assert_backends_agree(careless, 1, a[:5], out)


def test_order_dependence_is_found():
    @tile_kernel
    def last_one_wins(out):
        ct.store(out, (0,), ct.bid(0))

    a, b, _ = vectors()
    assert_order_independent(new_add(), 2, a, b, a)
    assert (a == np.arange(32)).all()
    with pytest.raises(
        AssertionError, match=r"3 in the default order, 0 under tilekit.schedule\(0\)"
    ):
        assert_order_independent(last_one_wins, 4, np.zeros(1, np.int32))
    with pytest.raises(AssertionError, match="`a` differ|`out` differ"):
        assert_order_independent(new_add(), 2, (x := np.arange(48.0))[16:], np.ones(32), x)


@settings(max_examples=40)
@given(st.data(), strategies.dtypes("float", "int", "bool", "fp8"))
def test_any_drawn_array_can_be_copied(data, dtype):
    x = data.draw(strategies.arrays(dtype, [strategies.ragged_extents(4, min_size=0)] * 2))
    out = data.draw(strategies.arrays(dtype, x.shape))
    with tilekit.sanitize(unwritten=True):
        copy2d[ct.cdiv(x.shape[0], 4), ct.cdiv(x.shape[1], 4)](x, out)
    assert out.tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.ctypes.data % 16,
        lambda x: not x.flags.forc,
        lambda x: np.isnan(x).any(),
        lambda x: (x == np.finfo(x.dtype).smallest_subnormal).any(),
    ],
)
def test_arrays_reach_the_hard_cases(wanted):
    many = settings(max_examples=500)
    assert wanted(find(strategies.arrays(np.float32, (4, 8)), wanted, settings=many))


def test_the_plugin(pytester):
    pytester.makepyfile(
        test_it="""
        import cuda.tile as ct, numpy as np, pytest, tilekit
        @tilekit.tile_kernel
        def total(x, out):
            ct.store(out, (0,), ct.sum(ct.load(x, (0,), (8,))))
        def test_each(tilekit_backend):
            total[1](np.ones(5), np.ones(1))
        @pytest.mark.gpu
        def test_marked():
            assert False
        """
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        plain = pytester.runpytest_subprocess(
            "-p", "pytest_tilekit", "-rs", "--tilekit-manifest=m.json"
        )
        checked = pytester.runpytest_subprocess("-p", "pytest_tilekit", "--tilekit-sanitize")
    plain.assert_outcomes(passed=1, skipped=2)
    assert "No GPU is usable" in plain.stdout.str()
    assert "test_it:total" in (pytester.path / "m.json").read_text()
    checked.assert_outcomes(failed=1, skipped=2)


def test_the_plugin_imports_nothing_when_unused(pytester):
    pytester.makepyfile("""
        import sys
        def test_it(request):
            assert request.config.pluginmanager.has_plugin("pytest_tilekit")
            assert not {"tilekit", "cuda.tile"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess("-p", "pytest_tilekit").assert_outcomes(passed=1)
