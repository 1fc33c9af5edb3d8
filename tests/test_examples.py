import pytest
from ml_dtypes import bfloat16

import attention
import matmul
import rms_norm
import softmax
import tilekit
import vector_add
from tilekit import ArraySpec
from tilekit.moe import MoeInputMode, configs, warmup_token_counts
from tilekit.moe.kernels.gemm import grouped_gemm

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_120"]
SCRIPTS = [
    "vector_add",
    "softmax",
    "rms_norm",
    "matmul",
    "attention",
    "moe_block",
    "fused_op",
    "expert_parallel",
    pytest.param("numba_streams", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_runs_and_is_silent_under_the_sanitizer(name, python, root):
    output = python(root / "examples" / f"{name}.py", TILEKIT_SANITIZE=1).stdout
    assert "matches" in output
    assert "skipped" not in output or not tilekit.gpu_status()


@pytest.mark.parametrize("target", TARGETS)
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


@pytest.mark.parametrize("target", TARGETS)
def test_every_moe_tile_configuration_compiles(target):
    def weights(*shape):
        return ArraySpec((8, *shape), bfloat16)

    with tilekit.backend("cuda", target=target):
        reports = [
            warmup_token_counts(
                512, 2, weights(2048, 2048), MoeInputMode.TOKEN_ROWS, weighted=True
            ),
            warmup_token_counts(512, 2, weights(2048, 2048), down_weights=weights(2048, 1024)),
            warmup_token_counts(512, 2, weights(33, 17), MoeInputMode.ROUTED_ROWS, weighted=False),
        ]
    keys = [result.key for report in reports for result in report.results]
    fields = "rows", "tiles.columns", "tiles.depth", "tiles.persistent"
    built = {
        tuple(key.constants[f"config.{field}"] for field in fields)
        for key in keys
        if key in grouped_gemm.specializations
    }
    hopper = [configs.HOPPER_GATHERED, configs.HOPPER_SORTED, {16: configs.HOPPER_FEW_BLOCKS}]
    tables = [
        *(hopper if target == "sm_90" else [configs.UNTUNED]),
        dict.fromkeys(configs.UNTUNED, configs.RAGGED),
    ]
    shipped = {
        (rows, t.columns, t.depth, t.persistent) for table in tables for rows, t in table.items()
    }
    assert built == shipped
