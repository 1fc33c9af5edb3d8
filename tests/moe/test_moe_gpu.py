import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import moe_oracle as oracle
import tilekit
from moe_oracle import assert_rounds_to, normal
from tilekit.moe import MoeInputMode, MoeRouting, expert_layer, routed_grouped_matmul

pytestmark = pytest.mark.gpu
TOKEN_ROWS = MoeInputMode.TOKEN_ROWS


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def assert_rows(result, x, weights, ids, routes):
    for route in routes:
        exact = weights[ids.view(-1)[route]].double() @ x[route // ids.shape[1]].double()
        assert_rounds_to(tilekit.to_host(result[route]), exact.cpu().numpy())


@pytest.mark.parametrize("library", ["cupy", "numba.cuda"])
@pytest.mark.parametrize("on_stream", [False, True])
def test_results_are_of_the_callers_kind(library, on_stream):
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    move = module.asarray if library == "cupy" else tilekit.to_device
    stream = (module.cuda.Stream() if library == "cupy" else module.stream()) if on_stream else None
    ids, x, weights = (
        rng.integers(0, 3, (90, 2), np.int32),
        normal(rng, 90, 17),
        normal(rng, 3, 33, 17),
    )
    routing, on_gpu = MoeRouting(move(ids), 3, stream=stream), move(x)
    result = routed_grouped_matmul(on_gpu, move(weights), routing, TOKEN_ROWS, stream=stream)
    assert type(result) is type(on_gpu)
    assert_rounds_to(tilekit.to_host(result), oracle.matmul(x.repeat(2, 0), weights, ids))


def test_mixed_devices_are_refused():
    routing = MoeRouting(np.zeros((1, 1), np.int32), 1)
    with pytest.raises(tilekit.TilekitError, match="`routing` is on the host"):
        routed_grouped_matmul(randn(1, 8), randn(1, 8, 8), routing, TOKEN_ROWS)


def test_a_hundred_runs_give_the_same_bits():
    ids, x, weights = (
        torch.randint(128, (4097, 16), device="cuda"),
        randn(4097, 128),
        randn(128, 256, 128),
    )
    first = MoeRouting(ids, 128)
    expected = routed_grouped_matmul(x, weights, first, TOKEN_ROWS)
    assert_rows(expected, x, weights, ids, [0, 999, ids.numel() - 1])
    for _ in range(100):
        routing = MoeRouting(ids, 128)
        assert torch.equal(routing._tables[0], first._tables[0])
        assert torch.equal(routed_grouped_matmul(x, weights, routing, TOKEN_ROWS), expected)


@pytest.mark.parametrize("tokens", [7, 500])
def test_a_graph_follows_changed_ids(tokens):
    def run():
        routing = MoeRouting(ids, 16)
        rows = routed_grouped_matmul(x, gate_up, routing, TOKEN_ROWS, scales)
        return rows, expert_layer(x, gate_up, down, routing, scales)

    x, gate_up, down = randn(tokens, 128), randn(16, 256, 128), randn(16, 128, 128)
    ids, scales = (
        torch.randint(16, (tokens, 4), device="cuda"),
        torch.rand(tokens, 4, device="cuda"),
    )
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = run()
    for high in (17, 2):
        ids.random_(-1, high)
        graph.replay()
        assert all(map(torch.equal, captured, run()))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "n", "k"),
    [
        (32767, 8, 8, 8192, 64),  # the output is just under 2^31 elements
        (262143, 1, 8, 64, 8192),  # the input is
        (64, 8, 1023, 2048, 1024),  # the weights are
        (64, 8, 512, 2048, 4096),  # the weights are past 2^32
        (64, 8, 600, 2047, 2049),  # past 2^31, and too ragged for the copy engine
    ],
)
def test_sizes_at_the_i32_limit(tokens, top_k, experts, n, k):
    x, weights = randn(tokens, k), randn(experts, n, k)
    ids = torch.randint(experts, (tokens, top_k), device="cuda")
    ids[-1, -1] = experts - 1
    large = weights.numel() >= 2**31
    result = routed_grouped_matmul(
        x, weights, MoeRouting(ids, experts), TOKEN_ROWS, allow_large_weights=large
    )
    assert_rows(result, x, weights, ids, [0, ids.numel() // 2, ids.numel() - 1])
    del x, weights, result
    torch.cuda.empty_cache()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is missing")
def test_compute_sanitizer_finds_nothing(tmp_path):
    script = tmp_path / "moe.py"
    script.write_text("""
import numpy as np, tilekit
from ml_dtypes import bfloat16
from tilekit.moe import *
with tilekit.backend("cuda"):  # each array then has an allocation of its own
    for tokens, k, inner in ((3, 17, 33), (300, 136, 72)):
        ids = np.random.default_rng(0).integers(-1, 5, (tokens, 2))
        x, scales = np.ones((tokens, k), bfloat16), np.ones((tokens, 2), np.float32)
        gate_up, down = np.ones((4, 2 * inner, k), bfloat16), np.ones((4, k, inner), bfloat16)
        routing = MoeRouting(ids, 4)
        routed_grouped_matmul(x, gate_up, routing, MoeInputMode.TOKEN_ROWS, scales)
        expert_layer(x, gate_up, down, routing, scales)
""")
    command = ["compute-sanitizer", "--report-api-errors", "no", sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr
    assert result.returncode == 0, result.stderr
