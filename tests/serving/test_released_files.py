"""Files that releases 0.1 and 0.2 wrote. `tests/stored/served*.py` has the calls behind them."""

import os
import zipfile

import pytest

pytestmark = pytest.mark.usefixtures("project")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
NO_COMPILER = {"CUTILE_TILEIRAS_PATH": "/missing"}
LOAD = """
    import sys, served, tilekit
    print(len(tilekit.load_bundle(sys.argv[1])), tilekit.counters().compiles)
    if tilekit.gpu_status():
        with tilekit.frozen(), tilekit.backend("cuda"):
            served.call_moe()
            if served.pick.specializations:
                served.call_pick()
"""


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.exhaustive
def test_the_manifest_warms_the_same_calls(python, project, migrated, tilekit_backend):
    if migrated:
        python("-m", "tilekit", "migrate", "manifest-moe-v1.json")
        assert "_kernels" not in (project / "manifest-moe-v1.json").read_text()
    script = """
        import served, tilekit
        tilekit.warmup_manifest("manifest-moe-v1.json").check()
        with tilekit.frozen():
            served.call_pick(), served.call_moe()
            # Release 0.1 served these with the same kernels.
            served.call_moe([(1, "int32"), (16, "int32"), (97, "int64"), (208, "int64")])
    """
    python(script=script, TILEKIT_BACKEND=tilekit_backend)


@pytest.fixture(params=[NO_GPU, pytest.param({}, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def machine(request):
    return request.param


@pytest.mark.exhaustive
def test_the_miscompiled_kernel_is_rebuilt(python, machine):
    result = python("script.py", "bundle-moe-v1.zip", script=LOAD, **machine)
    keys, compiles = map(int, result.stdout.split())
    assert keys >= 16 and compiles >= 1 and "pick" in result.stderr


@pytest.mark.exhaustive
def test_without_a_compiler_the_error_names_the_command_that_migrates(
    python, machine, project, root
):
    load = "script.py", "bundle-moe-v1.zip"
    refused = python(*load, script=LOAD, check=False, **NO_COMPILER, **machine)
    assert "run `tilekit migrate bundle-moe-v1.zip`" in refused.stderr
    python("-m", "tilekit", "migrate", "bundle-moe-v1.zip")
    keys, compiles = map(int, python(*load, **NO_COMPILER, **machine).stdout.split())
    assert keys >= 16 and compiles == 0
    with zipfile.ZipFile(project / "bundle-moe-v1.zip") as archive:
        assert not any(os.fsencode(root) in archive.read(name) for name in archive.namelist())


def test_a_changed_kernel_is_refused_and_not_rebuilt(python, project):
    source = project / "served.py"
    source.write_text(source.read_text().replace("+ shift", "- shift"))
    result = python("script.py", "bundle-moe-v1.zip", script=LOAD, check=False, **NO_GPU)
    assert "does not match the source of kernel served:pick" in result.stderr


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.exhaustive
def test_a_version_2_manifest_warms_the_same_calls(python, project, migrated, tilekit_backend):
    if migrated:
        python("-m", "tilekit", "migrate", "manifest-moe-v2.json")
        assert '"version": 3' in (project / "manifest-moe-v2.json").read_text()
    script = """
        import served_v2, tilekit
        report = tilekit.warmup_manifest("manifest-moe-v2.json").check()
        assert "weight_gradient" in {result.kernel for result in report.results}
        with tilekit.frozen():
            served_v2.call_matmuls(), served_v2.call_layer()
    """
    python(script=script, TILEKIT_BACKEND=tilekit_backend)


def test_a_version_2_bundle_serves_its_matmuls(python, machine):
    script = """
        import served_v2, tilekit
        print(len(tilekit.load_bundle("bundle-moe-v2.zip")))
        if tilekit.gpu_status().architecture == "sm_90":
            with tilekit.frozen(), tilekit.backend("cuda"):
                served_v2.call_matmuls()
    """
    assert python(script=script, **machine).stdout == "4\n"


def test_the_tiles_and_the_pickles_of_release_0_2_still_work(python):
    script = """
        import pickle, numpy as np, served_v2, tilekit
        from tilekit import moe
        hinted, tuned, routing, weights, activation = pickle.load(open("pickles-0.2.bin", "rb"))
        x = np.zeros(4)
        assert hinted[1].key(x, 4).options == {"occupancy": 3}
        tuned[1](x)
        assert (x == 4).all() and activation == moe.Activation(limit=7)
        call = served_v2.ones(40, 64), weights, routing, moe.MoeInputMode.TOKEN_ROWS
        assert (moe.routed_grouped_matmul(*call) == 32).all()
        tilekit.load_choices("tiles-v1.json")
        *_, key = moe.warmup_routed_grouped_matmul(*call)
        assert (key.constants["tiles.group"], key.options["occupancy"]) == (7, 5)
        assert (moe.routed_grouped_matmul(*call) == 32).all()
    """
    python(script=script)
