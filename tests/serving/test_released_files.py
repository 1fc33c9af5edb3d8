"""Files that release 0.1 wrote, which hold MoE kernels and a kernel with a scalar hint."""

import pytest

pytestmark = pytest.mark.usefixtures("project")


def test_the_manifest_warms_the_same_calls(python):
    script = """
        import served, tilekit
        with tilekit.backend("reference"):
            tilekit.warmup_manifest("manifest-moe-v1.json").check()
            with tilekit.frozen():
                served.call_pick(), served.call_moe()
    """
    assert python(script=script).returncode == 0


def test_the_bundle_opens_whole(python):
    script = """
        import tilekit
        print(len(tilekit.load_bundle("bundle-moe-v1.zip")))
    """
    assert python(script=script, CUDA_VISIBLE_DEVICES="").stdout == "16\n"
