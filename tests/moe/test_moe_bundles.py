"""Quantised weights in a bundle."""

import pytest


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Fp8Weights", "Mxfp4Weights"])
def test_a_bundle_serves_them_with_no_compiler(python, kind):
    calls = f"""
        import sys, numpy as np, tilekit
        from ml_dtypes import bfloat16
        from tilekit.moe import {kind}, MoeRouting, expert_layer
        def call():
            stacks = [{kind}.quantize(np.ones((2, n, 32), bfloat16)) for n in (64, 32)]
            for tokens in (1, 40):
                routing = MoeRouting(np.ones((tokens, 1), np.int32), 2)
                x, scales = np.ones((tokens, 32), bfloat16), np.ones((tokens, 1), np.float32)
                assert (expert_layer(x, *stacks, routing, scales) == 32**3).all()
    """
    make = """
        call(), tilekit.save_manifest("m.json")
        print(len(tilekit.export_bundle("m.json", "m.bundle", "sm_90").results))
    """
    serve = """
        print(len(tilekit.load_bundle("m.bundle")))
        if tilekit.gpu_status().architecture == "sm_90":
            with tilekit.frozen(), tilekit.backend("cuda"):
                call()
    """
    made = python(script=calls + make).stdout
    assert int(made) >= 9
    assert python(script=calls + serve, CUTILE_TILEIRAS_PATH="/missing").stdout == made
