import pytest
from ml_dtypes import bfloat16

import attention
import matmul
import rms_norm
import softmax
import tilekit
import vector_add
from tilekit import ArraySpec

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_120"]
SCRIPTS = [
    "vector_add",
    "softmax",
    "rms_norm",
    "matmul",
    "attention",
    "fused_op",
    pytest.param("numba_streams", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_runs_and_is_silent_under_the_sanitizer(name, python, root):
    output = python(root / "examples" / f"{name}.py", TILEKIT_SANITIZE=1).stdout
    assert "matches" in output
    assert "skipped" not in output or not tilekit.gpu_status()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.exhaustive
def test_every_example_compiles(target):
    import fused_op

    vector, rows = ArraySpec(1000, "float32"), ArraySpec((37, 1000), "float32")
    launches = [
        (vector_add.add, 1, [vector] * 3),
        (fused_op.forward_kernel, 1, [vector] * 3),
        (fused_op.backward_kernel, 1, [vector] * 5),
        softmax.launch_for(rows, rows),
        rms_norm.launch_for(rows, vector, rows),
        matmul.launch_for(*[ArraySpec((200, 200), bfloat16)] * 3),
        attention.launch_for(*[ArraySpec((2, 150, 64), "float16")] * 4),
    ]
    with tilekit.backend("cuda", target=target):
        report = tilekit.warmup_many([(kernel[grid], args) for kernel, grid, args in launches])
    assert not report.failures, str(report)
