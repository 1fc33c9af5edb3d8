import pytest
from ml_dtypes import bfloat16

import tilekit
from tilekit import ArraySpec
from tilekit.moe import MoeInputMode, configs, warmup_token_counts
from tilekit.moe.kernels.gemm import grouped_gemm

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_120"]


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
