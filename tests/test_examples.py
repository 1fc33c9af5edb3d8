import numpy as np
import pytest
import torch
from hypothesis import given, settings
from ml_dtypes import bfloat16

import attention
import matmul
import paged_decode
import rms_norm
import softmax
import tilekit
import vector_add
from tilekit import ArraySpec
from tilekit.testing import assert_matches, strategies

TARGETS = ["sm_80", "sm_90", "sm_100", "sm_120"]
SCRIPTS = [
    "vector_add",
    "softmax",
    "rms_norm",
    "matmul",
    "attention",
    "fused_op",
    pytest.param("jax_call", marks=pytest.mark.gpu),
    pytest.param("numba_streams", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_runs_and_is_silent_under_the_sanitizer(name, python, root):
    variables = {"TILEKIT_SANITIZE": 1, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    output = python(root / "examples" / f"{name}.py", **variables).stdout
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


def into_new_array(launch_for):
    def function(x, *others):
        kernel, grid, args = launch_for(x, *others, out := np.empty_like(x))
        kernel[grid](*args)
        return out

    return function


def product(a, b):
    matmul.matmul(a, b, out := np.empty((len(a), b.shape[1]), a.dtype))
    return out


def attend(q, k, v):
    attention.attention(q, k, v, out := np.empty_like(q))
    return out


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "reference", "shapes", "options"),
    [
        (into_new_array(softmax.launch_for), softmax.expected, ["m n"], {"dtype": np.float32}),
        (
            into_new_array(rms_norm.launch_for),
            rms_norm.expected,
            ["m n", "n"],
            {"dtype": np.float32},
        ),
        (product, np.matmul, ["m k", "k n"], {"dtype": bfloat16}),
        (
            attend,
            attention.expected,
            ["h n 64"] * 3,
            {"dtype": np.float16, "h": [1, 2], "n": range(1, 200)},
        ),
    ],
    ids=["softmax", "rms_norm", "matmul", "attention"],
)
def test_it_matches_its_reference(function, reference, shapes, options):
    @settings(max_examples=6)
    @given(strategies.operands(*shapes, **options))
    def check(operands):
        assert_matches(function, reference, *operands)

    check()


@settings(max_examples=6)
@given(strategies.operands("m n", "m n", dtype=torch.float32))
def test_the_fused_op_and_its_gradients_match(operands):
    import fused_op

    reference = lambda gate, up: torch.nn.functional.silu(gate) * up  # noqa: E731
    assert_matches(fused_op.swiglu, reference, *operands, gradients=True)


@pytest.mark.parametrize("lengths", [[1, 128], [70, 65]])
def test_paged_decoding_matches_in_every_configuration(lengths, device):
    torch.manual_seed(0)
    q, k, v, pages, _ = args = paged_decode.problem(lengths, 128, 4, 2, 32, 64, device)
    for own, length in zip(pages, lengths, strict=True):
        for cache in (k, v):
            cache[own[(length - 1) // 64], :, (length - 1) % 64 + 1 :] = torch.nan
    configs = [own for own in paged_decode.CONFIGS if own.occupancy == 2]
    decode = tilekit.autotune(configs, filter=paged_decode.suits)(paged_decode.decode.__wrapped__)
    assert_matches(decode, paged_decode.expected, *args)
    assert not decode(q, k, v, pages, args[-1] * 0).any()


@pytest.mark.gpu
def test_paged_decoding_is_bundled_with_no_gpu_and_served_with_no_compiler(python, root):
    script = root / "examples" / "paged_decode.py"
    python(script, "bundle", "decode.bundle", CUDA_VISIBLE_DEVICES="")
    served = python(script, "serve", "decode.bundle", CUTILE_TILEIRAS_PATH="/missing").stdout
    assert served.count("is served by") == 3 and "\n0 compiles" in served
