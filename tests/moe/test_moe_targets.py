import pytest
from ml_dtypes import bfloat16

import tilekit
from tilekit import ArraySpec, backends
from tilekit.arrays import NOWHERE
from tilekit.compiler import resources
from tilekit.compiler.remarks import Remark
from tilekit.inspection.advice import faults
from tilekit.moe import (
    Activation,
    MoeInputMode,
    MoeRouting,
    configs,
    requests,
    warmup_token_counts,
    warmup_topk_gating,
)
from tilekit.moe.kernels.gemm import grouped_gemm
from tilekit.moe.kernels.parameter_gradients import weight_gradient
from tilekit.moe.requests import LAYER, Call, Operands
from tilekit.moe.routing import routes_of
from tilekit.serving import warmup

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_120"]


def assert_no_faults(kernel, target):
    """What `inspect` would condemn, in the code that is already compiled."""
    built = [s.built.get(("cuda", target)) for s in kernel._family.ready.values()]
    assert any(built)
    for cubin in filter(None, built):
        remarks = [Remark(*fields) for fields in cubin.remarks]
        assert any(remark.is_mma for remark in remarks)
        assert not faults(resources.read(cubin.image), remarks), cubin.key


@pytest.mark.parametrize("target", TARGETS)
def test_every_shipped_tile_uses_tensor_cores_and_does_not_spill(target):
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
    assert_no_faults(grouped_gemm, target)


@pytest.mark.parametrize("target", TARGETS)
def test_gating_and_a_training_step_compile(target):
    def transposed(n, k):
        return ArraySpec((8, n, k), "float16", strides=(n * k, 1, n))

    x, logits = ArraySpec((3, 256), "float16"), ArraySpec((3, 8), "float32")
    routes = routes_of(MoeRouting(ArraySpec((3, 2), "int32"), 8))
    scales, bias = ArraySpec((3, 2), "float32"), ArraySpec((8, 256), "float16")
    operands = Operands(x, transposed(256, 256), bias, scales, transposed(256, 128), bias)
    call = Call(LAYER, operands, routes, False, Activation())
    backward = requests.backward(call, x, ArraySpec((6, 256), "float16"), [True] * 6)
    calls = [(r.operation, range(3, 4)) for r in (requests.forward(call, None, True), backward)]
    with tilekit.backend("cuda", target=target):
        assert len(warmup_topk_gating(logits, 2, backward=True)) == 2
        report = warmup.run(warmup.operation_jobs(calls, backends.resolve_for_warmup(NOWHERE)))
    assert report.results and not report.failures, str(report)
    assert_no_faults(weight_gradient, target)
