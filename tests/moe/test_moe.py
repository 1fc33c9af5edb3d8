import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import moe_oracle as oracle
import tilekit
from moe_oracle import assert_rounds_to, normal
from tilekit import ArraySpec, TilekitError
from tilekit.moe import (
    MoeInputMode,
    MoeRouting,
    expert_layer,
    routed_grouped_matmul,
    warmup_routed_grouped_matmul,
    warmup_token_counts,
)
from tilekit.moe.common.sorting import Sorting
from tilekit.moe.kernels.gemm import grouped_gemm
from tilekit.testing.strategies import moe_routings

TOKEN_ROWS, ROUTED_ROWS = MoeInputMode
both = pytest.mark.usefixtures("tilekit_backend")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check(rng, ids, experts, n=33, k=17, mode=TOKEN_ROWS, weighted=False):
    tokens, top_k = ids.shape
    x = normal(rng, tokens if mode is TOKEN_ROWS else ids.size, k)
    weights, scales = normal(rng, experts, n, k), rng.random(ids.shape, np.float32)
    scales = scales if weighted else None
    result = routed_grouped_matmul(x, weights, MoeRouting(ids, experts), mode, scales)
    rows = x.repeat(top_k, 0) if mode is TOKEN_ROWS else x
    assert_rounds_to(result, oracle.matmul(rows, weights, ids, scales))
    return result


@both
@pytest.mark.parametrize("experts", [1, 3, 60, 992, 993, 1023])
@pytest.mark.parametrize("tokens", [5, 130])
def test_all_tokens_on_the_last_expert(rng, experts, tokens):
    check(rng, np.full((tokens, 2), experts - 1, np.int32), experts)


@both
@pytest.mark.parametrize("top_k", [1, 2, 3, 6, 8, 10])
def test_top_k_and_token_counts(rng, top_k):
    for tokens in (1, 3, 127, 129):
        check(rng, rng.integers(0, 12, (tokens, top_k), np.int32), 12, weighted=True)


@both
@pytest.mark.parametrize(
    "invalid", [np.int32([-1, 4, 5]), np.uint32([0xFFFFFFFF, 4, 2**31]), np.int64([2**32, -1, 4])]
)
def test_invalid_ids_give_zero_rows_whatever_their_weights(rng, invalid):
    ids = np.array([[1, *invalid]], invalid.dtype)
    x, weights, scales = (
        normal(rng, 1, 17),
        normal(rng, 4, 34, 17),
        np.float32([[1] + [np.nan] * 3]),
    )
    routing = MoeRouting(ids, 4)
    with tilekit.sanitize(unwritten=["out"]):
        result = routed_grouped_matmul(x, weights, routing, TOKEN_ROWS, scales)
    assert result[0].any() and not result[1:].view(np.uint16).any()
    down = normal(rng, 4, 9, 17)
    exact = oracle.layer(x, weights, down, ids, scales)
    oracle.assert_layer_close(expert_layer(x, weights, down, routing, scales), exact)


@both
def test_duplicates_and_a_token_of_nans(rng):
    check(rng, np.zeros((1, 4), np.int32), 3)
    x, weights = normal(rng, 9, 17), normal(rng, 3, 33, 17)
    routing = MoeRouting(rng.integers(0, 3, (9, 2), np.int32), 3)
    before = routed_grouped_matmul(x, weights, routing, TOKEN_ROWS).view(np.uint16)
    x[4] = np.nan
    after = routed_grouped_matmul(x, weights, routing, TOKEN_ROWS)
    assert np.isnan(after[8:10].astype(float)).all()
    assert np.flatnonzero((after.view(np.uint16) != before).any(axis=1)).tolist() == [8, 9]


@both
def test_zero_tokens_launch_nothing(rng):
    before, ids = tilekit.counters(), np.zeros((0, 2), np.int32)
    assert check(rng, ids, 4).shape == (0, 33)
    args = normal(rng, 0, 8), normal(rng, 4, 6, 8), normal(rng, 4, 8, 3), MoeRouting(ids, 4)
    assert expert_layer(*args, np.zeros((0, 2), np.float32)).shape == (0, 8)
    assert tilekit.counters() == before


@settings(max_examples=30)
@given(
    moe_routings(max_tokens=200),
    st.sampled_from([(1, 1), (33, 17), (64, 64), (130, 200), (8, 136)]),
    st.sampled_from(list(MoeInputMode)),
    st.booleans(),
)
@pytest.mark.exhaustive
def test_any_routing_matches_the_oracle_and_the_other_backend(routing, sizes, mode, weighted):
    arguments = *routing, *sizes, mode, weighted
    with tilekit.sanitize():
        check(np.random.default_rng(0), *arguments)
    with tilekit.exact_mma("sm_90"):
        on_cpu = check(np.random.default_rng(0), *arguments)
    if gpu := tilekit.gpu_status():
        with tilekit.backend("cuda"):
            on_gpu = check(np.random.default_rng(0), *arguments)
        assert gpu.architecture != "sm_90" or on_gpu.tobytes() == on_cpu.tobytes()


@both
@settings(max_examples=15)
@given(moe_routings(max_tokens=700))
def test_routing_is_a_stable_sort(routing):
    ids, experts = routing
    built, flat = MoeRouting(ids, experts), ids.ravel().astype(np.int64)
    if ids.size:
        buckets = np.where((flat >= 0) & (flat < experts), flat, experts)
        slots, owners, positions, *_ = built._tables
        rows = Sorting.of(ids.size, experts).rows
        assert slots[slots >= 0].tolist() == np.argsort(buckets, kind="stable").tolist()
        assert slots[positions].tolist() == list(range(ids.size))
        assert (owners[positions // rows] == buckets).all()
        assert owners[-1] == (owners[:-1] >= 0).sum()
        assert rows < 64 or owners[-2] == -1 - (owners[:-1] == experts).sum()


@both
@pytest.mark.parametrize(
    ("counts", "padding"),
    [([64, 0, 1, 9], [0, 63, 55]), ([65, 3, 60, 9], [0, 63, 61, 4, 55]), ([127, 256], [1, 0, 0])],
    ids=["one chunk", "two chunks", "full blocks"],
)
def test_from_64_slots_a_blocks_last_one_counts_its_padding(rng, counts, padding):
    ids = rng.permutation(np.arange(len(counts)).repeat(counts))
    slots, owners, *_ = MoeRouting(ids[:, None], len(counts) - 1)._tables
    last = slots.reshape(len(owners) - 2, -1)[: owners[-1], -1]
    assert np.maximum(-last, 0).tolist() == padding


@both
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "inner"),
    [(1, 8, 64, 128), (37, 5, 33, 17), (70, 4, 128, 72), (190, 3, 64, 128), (300, 3, 264, 256)],
)
def test_the_layer(rng, tokens, experts, hidden, inner):
    ids, scales = rng.integers(-1, experts, (tokens, 2)), rng.random((tokens, 2), np.float32)
    x = (normal(rng, tokens, hidden) * hidden**-0.5).astype(bfloat16)
    gate_up, down = normal(rng, experts, 2 * inner, hidden), normal(rng, experts, hidden, inner)
    with tilekit.sanitize():
        result = expert_layer(x, gate_up, down, MoeRouting(ids, experts), scales)
    oracle.assert_layer_close(result, oracle.layer(x, gate_up, down, ids, scales))


def as_tensor(array, device="cpu"):
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_is_filled_and_its_guards_stay(rng, device):
    ids, x, weights = rng.integers(0, 3, (5, 2)), normal(rng, 5, 17), normal(rng, 3, 33, 17)
    memory = torch.full((7 + 330 + 7,), 3.0, dtype=torch.bfloat16, device=device)
    out, routing = memory[7:-7].view(10, 33), MoeRouting(as_tensor(ids, device), 3)
    args = as_tensor(x, device), as_tensor(weights, device), routing, TOKEN_ROWS
    assert routed_grouped_matmul(*args, out=out) is out
    assert_rounds_to(tilekit.to_host(out), oracle.matmul(x.repeat(2, 0), weights, ids))
    assert (memory[:7] == 3).all() and (memory[-7:] == 3).all()
    assert torch.equal(routed_grouped_matmul(*args), out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torch_compile(rng, device):
    def model(x, gate_up, down, ids, scales):
        routing = MoeRouting(ids, 4)
        rows = routed_grouped_matmul(x, gate_up, routing, MoeInputMode.TOKEN_ROWS, scales)
        return rows, expert_layer(x, gate_up, down, routing, scales)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 100):
        arrays = (
            normal(rng, tokens, 16),
            normal(rng, 4, 32, 16),
            normal(rng, 4, 16, 16),
            rng.integers(0, 4, (tokens, 2)),
            rng.random((tokens, 2), np.float32),
        )
        args = [as_tensor(array, device) for array in arrays]
        assert all(map(torch.equal, compiled(*args), model(*args)))


def call_with(**changes):
    arguments = {
        "input": np.zeros((4, 8), bfloat16),
        "expert_weights": np.zeros((3, 5, 8), bfloat16),
        "routing": MoeRouting(np.zeros((4, 2), np.int32), 3),
        "input_mode": TOKEN_ROWS,
    }
    return routed_grouped_matmul(**arguments | changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", np.zeros((4, 8), np.float16)),
        ("input", np.zeros((8, 8), bfloat16)),
        ("input", np.zeros((4, 9), bfloat16)),
        ("input", np.zeros((8, 4), bfloat16).T),
        ("input", [[0.0]]),
        ("input", ArraySpec((4, 8), bfloat16)),
        ("expert_weights", np.zeros((4, 5, 8), bfloat16)),
        ("expert_weights", np.zeros((3, 0, 8), bfloat16)),
        ("expert_weights", np.zeros((15, 8), bfloat16)),
        ("routing", np.zeros((4, 2), np.int32)),
        ("input_mode", "token_rows"),
        ("route_weights", np.zeros((4, 2))),
        ("route_weights", np.zeros(8, np.float32)),
        ("out", np.zeros((8, 6), bfloat16)),
        ("out", np.broadcast_to(np.zeros((8, 5), bfloat16), (8, 5))),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(TilekitError, match=f"`{name}`"):
        call_with(**{name: value})


def test_bad_routings_and_an_overlapping_output():
    ids, memory = np.zeros((4, 2), np.int32), np.zeros(60, bfloat16)
    for experts in (0, 1024, 2.0, True):
        with pytest.raises(TilekitError, match="`num_experts`.*1023"):
            MoeRouting(ids, experts)
    for bad in (ids.T, ids[:, :0], ids.ravel(), ids.astype(np.int16), ids.astype(np.float32)):
        with pytest.raises(TilekitError, match="`topk_ids`"):
            MoeRouting(bad, 3)
    with pytest.raises(TilekitError, match="`out` overlaps `input`"):
        call_with(input=memory[:32].reshape(4, 8), out=memory[20:].reshape(8, 5))


def warm_specs(tokens, top_k, experts, n, k, call=warmup_routed_grouped_matmul, **options):
    routing = MoeRouting(ArraySpec((tokens, top_k), np.int32), experts)
    x, weights = ArraySpec((tokens, k), bfloat16), ArraySpec((experts, n, k), bfloat16)
    with tilekit.backend("reference"):
        return call(x, weights, routing, TOKEN_ROWS, **options)


@pytest.mark.parametrize("call", [warmup_routed_grouped_matmul, routed_grouped_matmul])
@pytest.mark.parametrize(
    ("sizes", "quantity", "value"),
    [
        ((56000, 8, 8, 7168, 64), "output", 56000 * 8 * 7168),
        ((2**16, 1, 1, 1, 2**15), "element count of `input`", 2**31),
        ((1, 1, 512, 1024, 4096), "element count of `expert_weights`", 2**31),
        ((1, 1, 1, 2**31, 1), "out_features dimension", 2**31),
        ((2**30, 2, 1, 1, 1), "route count", 2**31),
        ((2**31 - 1, 1, 1, 1, 1), "padded route count", 2**31 + 128),
    ],
)
def test_past_i32_is_refused(sizes, quantity, value, call):
    with pytest.raises(TilekitError, match=f"{quantity}.* is {value}, past the i32"):
        warm_specs(*sizes, call)


def test_up_to_i32_and_the_opt_in_are_accepted():
    assert warm_specs(1, 1, 1, 2**31 - 1, 1)
    assert warm_specs(1, 1, 1, 1, 2**31 - 1)
    assert warm_specs(1, 8, 512, 2048, 4096, allow_large_weights=True)


@both
def test_warmup_compiles_exactly_what_the_call_needs(rng, tilekit_backend):
    n = {"reference": 21, "cuda": 22}[tilekit_backend]
    args = normal(rng, 4, 8), normal(rng, 3, n, 8), MoeRouting(np.zeros((4, 2), np.int32), 3)
    before, out = set(grouped_gemm.specializations), np.zeros((8, n), bfloat16)
    keys = warmup_routed_grouped_matmul(*args, TOKEN_ROWS, out=out)
    assert len(keys) == 1 and set(grouped_gemm.specializations) - before == set(keys)
    assert not out.any()
    with tilekit.frozen():
        assert routed_grouped_matmul(*args, TOKEN_ROWS).any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.exhaustive
def test_every_token_count_is_warm(device):
    gate_up, down = (torch.ones(40, n, 8, device=device).bfloat16() for n in (16, 8))
    x, scales = torch.ones(4096, 8, device=device).bfloat16(), torch.ones(4096, 2, device=device)
    ids = torch.randint(40, (4096, 2), device=device)
    warmup_token_counts(4096, 2, gate_up, TOKEN_ROWS, weighted=False, ids_dtype=torch.int64)
    warmup_token_counts(4096, 2, gate_up, down_weights=down, ids_dtype=torch.int64)
    compiles = tilekit.counters().compiles
    with tilekit.frozen():
        for tokens in range(1, 4097):
            # An interpreted launch at every count would take minutes, so the CPU warms each.
            if device == "cpu" and tokens > 70 and tokens % 256:
                routing = MoeRouting(ArraySpec((tokens, 2), torch.int64), 40)
                warmup_routed_grouped_matmul(x[:tokens], gate_up, routing, TOKEN_ROWS)
                continue
            routing = MoeRouting(ids[:tokens], 40)
            routed_grouped_matmul(x[:tokens], gate_up, routing, TOKEN_ROWS)
            expert_layer(x[:tokens], gate_up, down, routing, scales[:tokens])
    assert tilekit.counters().compiles == compiles
