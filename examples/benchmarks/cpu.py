"""The reference backend beside NumPy and the interpreters of Triton and Pallas, on one core.

pip install triton jax && python cpu.py          (--no-peers needs neither)
"""

import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA has no setting for it
sys.path.insert(0, str(Path(__file__).parent.parent))

import statistics
import time
from collections import defaultdict

import numpy as np
from ml_dtypes import bfloat16

import attention
import matmul
import rms_norm
import softmax
import tilekit
from cpu_measuring import best_in_turns, mebibytes, milliseconds, normal, rng
from tilekit.moe import MoeInputMode, MoeRouting, routed_grouped_matmul
from vector_add import add


def of_example(launch_for, plain, inputs, out, **options):
    kernel, grid, args = launch_for(*inputs, out, **options)
    return inputs, out, lambda: kernel[grid](*args), lambda: plain(*inputs)


def of_moe(tokens, top_k=4, experts=64, size=256):
    x, weights = normal(bfloat16, tokens, size), normal(bfloat16, experts, size, size)
    ids = rng.random((tokens, experts)).argsort()[:, :top_k].astype(np.int32)
    routing, out = MoeRouting(ids, experts), np.empty((ids.size, size), bfloat16)

    def plain():
        result, wide = np.empty_like(out), x.astype(np.float32)
        for expert, own in enumerate(weights):
            routes = np.flatnonzero(ids == expert)
            result[routes] = wide[routes // top_k] @ own.astype(np.float32).T
        return result

    def ours():
        routed_grouped_matmul(x, weights, routing, MoeInputMode.TOKEN_ROWS, out=out)

    # For the peers: each expert's routes, in blocks of 32 that are filled up with -1.
    groups = [np.flatnonzero(ids == expert) for expert in range(experts)]
    blocks = [np.pad(group, (0, -len(group) % 32), constant_values=-1) for group in groups]
    owners = np.repeat(np.arange(experts, dtype=np.int32), [len(b) // 32 for b in blocks])
    return (x, weights, np.concatenate(blocks).astype(np.int32), owners), out, ours, plain


def workload(name, scale=1):
    """The inputs, the output, and functions that run it on tilekit and in plain NumPy."""
    if name == "add":
        a, b, out = normal(np.float32, 3, scale << 22)
        return (a, b), out, lambda: add[scale << 12](a, b, out), lambda: np.add(a, b, out=out)
    if name in ("softmax", "RMS norm"):
        x, out = normal(np.float32, 2, 4096 * scale, 1024)
        module, inputs = (softmax, (x,)) if name == "softmax" else (rms_norm, (x, x[0].copy()))
        return of_example(module.launch_for, module.expected, inputs, out)
    if name == "matmul":
        (a, out), b = normal(np.float16, 2, 1024 * scale, 1024), normal(np.float16, 1024, 1024)

        def plain(a, b):
            return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)

        return of_example(matmul.launch_for, plain, (a, b), out, tile=(64, 64, 32))
    if name == "attention":
        *inputs, out = normal(np.float16, 4, 4 * scale, 512, 64)
        return of_example(attention.launch_for, attention.expected, inputs, out)
    return of_moe(256 * scale)


def timed_and_checked(run, expected):
    start = time.perf_counter()
    result = run()
    elapsed = (time.perf_counter() - start) * 1e3
    error = np.linalg.norm(np.asarray(result, np.float32) - expected) / np.linalg.norm(expected)
    assert error < 1e-2, f"wrong result: relative error {error}"
    return elapsed


def measure(name, peers):
    inputs, out, ours, plain = workload(name)
    expected = plain().astype(np.float32)
    out[...] = 0
    row = {"first": timed_and_checked(lambda ours=ours: ours() or out, expected)}
    row["tilekit"], row["NumPy"] = best_in_turns([ours, plain], turns=5, repeats=4)
    with tilekit.sanitize():
        row["sanitized"] = milliseconds(ours, 3)
    if peers:
        pallas = peers.with_pallas(name, inputs, out)
        row["Triton"] = timed_and_checked(peers.with_triton(name, inputs, out), expected)
        row |= {
            "Pallas first": timed_and_checked(pallas, expected),
            "Pallas": milliseconds(pallas, 3),
        }
    larger = workload(name, 10)[2]
    row |= {"10x": milliseconds(larger, 3), "10x MiB": mebibytes(larger)}
    with tilekit.sanitize():
        row |= {"sanitized 10x": milliseconds(larger, 2), "sanitized 10x MiB": mebibytes(larger)}
    return row


def main():
    peers = None if "--no-peers" in sys.argv else __import__("cpu_peers")
    ratios = defaultdict(list)
    print("Milliseconds, the best of several runs. RMS norm is left out of the means.")
    for name in ("add", "softmax", "matmul", "MoE", "attention", "RMS norm"):
        row = measure(name, peers)
        print(f"{name:10}", ", ".join(f"{column} {value:.1f}" for column, value in row.items()))
        for column in (
            row.keys() & {"Triton", "NumPy", "sanitized", "10x"} if name != "RMS norm" else ()
        ):
            ratios[column].append(row[column] / row["tilekit"])
    for column, values in sorted(ratios.items()):
        print(
            f"{column} over tilekit: geometric mean {statistics.geometric_mean(values):.2f},"
            f" from {min(values):.2f} to {max(values):.2f}"
        )

    a, b, out = normal(np.float32, 3, 1024)
    print(f"one block: {milliseconds(lambda: add[1](a, b, out), 2000) * 1e3:.0f} microseconds")
    x, weights = normal(bfloat16, 64, 64), normal(bfloat16, 1023, 64, 64)
    ids = rng.integers(0, 1023, (64, 8))
    routed = milliseconds(
        lambda: routed_grouped_matmul(x, weights, MoeRouting(ids, 1023), MoeInputMode.TOKEN_ROWS)
    )
    print(f"MoE with 1023 experts, 64 tokens, top_k 8, N = K = 64, routing included: {routed:.1f}")


if __name__ == "__main__":
    main()
