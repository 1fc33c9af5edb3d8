"""The pytest plugin's manifest and target."""

import pytest

from tilekit.serving import manifest

TESTS = """
import numpy as np, pytest, cuda.tile as ct, tilekit
@tilekit.tile_kernel
def fill(x):
    ct.store(x, (0,), ct.ones((16,), x.dtype))
def test_floats():
    fill[1](np.zeros(16, "f4"))
def test_fails():
    fill[1](np.zeros(16, "i4"))
    assert False
def test_bytes():
    fill[1](np.zeros(16, "i1"))
def test_plain():
    pass
def test_skips():
    pytest.skip()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # for speed
    return lambda *options: pytester.runpytest_subprocess("-p", "pytest_tilekit", *options)


@pytest.mark.exhaustive
def test_only_a_run_that_passes_replaces_the_manifest(pytester, run):
    def dtypes_after(*options):
        run("--tilekit-manifest=m.json", *options)
        entries = manifest.read(pytester.path / "m.json")
        return {entry["key"]["leaves"][0]["array"]["dtype"] for entry in entries}

    pytester.makepyfile(test_it=TESTS, broken="import absent_module")
    assert dtypes_after("-k", "floats") == {"float32"}
    for slip in (["--collect-only"], ["typo.py"], ["broken.py"], ["-k", "skips"], ["-k", "plain"]):
        assert dtypes_after(*slip) == {"float32"}, slip
    assert dtypes_after("-x", "-k", "not floats") == {"float32", "int32"}
    assert dtypes_after("-k", "bytes") == {"int8"}


def test_the_target_is_what_the_emulated_gpu_claims_and_has(pytester, run):
    pytester.makepyfile(
        test_it="""
        import cuda.tile as ct, cupy, ml_dtypes, numpy as np, pytest, tilekit
        @tilekit.tile_kernel
        def fill(x):
            ct.store(x, (0,), ct.ones((16,), x.dtype))
        def test_ampere():
            assert cupy.cuda.Device().compute_capability == "80"
            with pytest.raises(ct.TileError, match="sm_80"):
                fill[1](np.zeros(16, ml_dtypes.float8_e4m3fn))
        """
    )
    run("--tilekit-cpu", "--tilekit-target=sm_80").assert_outcomes(passed=1)
    assert "Add --tilekit-cpu" in run("--tilekit-target=sm_80").stderr.str()
    assert "Choose one of sm_80" in run("--tilekit-cpu", "--tilekit-target=80").stderr.str()
