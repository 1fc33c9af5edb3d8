"""GPU time of each example beside ct.launch, and host time per warm launch beside Triton too."""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import cuda.tile as ct
import torch
import triton
import triton.language as tl
from triton.testing import do_bench

import tilekit

sys.path.insert(0, str(Path(__file__).parent.parent))
import attention
import matmul
import rms_norm
import softmax
from vector_add import add


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def gpu_times():
    launches = {
        "vector add, 2^27 f32": (add, (2**17,), (*randn(3, 2**27), 1024)),
        "softmax, 32768 x 4096 f32": softmax.launch_for(*randn(2, 32768, 4096)),
        "RMS norm, 32768 x 4096 f32": rms_norm.launch_for(
            randn(32768, 4096), randn(4096), randn(32768, 4096)
        ),
        "matmul, 4096^3 bf16": matmul.launch_for(*randn(3, 4096, 4096, dtype=torch.bfloat16)),
        "attention, 64 x 4096 x 64 f16": attention.launch_for(
            *randn(4, 64, 4096, 64, dtype=torch.float16)
        ),
    }
    for name, (kernel, grid, args) in launches.items():
        plain_kernel = ct.kernel(kernel.__wrapped__, **kernel[grid].key(*args).options)
        plain = partial(ct.launch, torch.cuda.current_stream(), grid, plain_kernel)
        runs = [partial(kernel[grid], *args), partial(plain, args)]
        rounds = [[do_bench(run, 5, 20, return_mode="median") for run in runs] for _ in range(5)]
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"{name:32} tilekit {ours:7.1f} ct.launch {theirs:7.1f} ratio {ours / theirs:.3f}")


@triton.jit
def triton_add(a, b, out, n, TILE: tl.constexpr):
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    mask = offsets < n
    tl.store(out + offsets, tl.load(a + offsets, mask) + tl.load(b + offsets, mask), mask)


triton_tuned = triton.autotune([triton.Config({"TILE": tile}) for tile in (512, 1024)], ["n"])(
    triton_add
)
tuned = tilekit.autotune(tilekit.Config.product(TILE=[512, 1024]))(add)


def grid(args):
    return ((4096 + args["TILE"] - 1) // args["TILE"],)


def host_times():
    a, b, out = (randn(4096) for _ in range(3))
    plain, stream = ct.kernel(add.__wrapped__), torch.cuda.current_stream()
    runs = {
        "tilekit": lambda: add[4](a, b, out, 1024),
        "tilekit, tuple grid and keyword": lambda: add[(4,)](a, b, out, TILE=1024),
        "Triton": lambda: triton_add[(4,)](a, b, out, 4096, 1024),
        "tilekit, autotuned": lambda: tuned[grid](a, b, out),
        "Triton, autotuned": lambda: triton_tuned[grid](a, b, out, 4096),
        "tilekit bind": add[4].bind(a, b, out, 1024),
        "ct.launch, stream at hand": lambda: ct.launch(stream, (4,), plain, (a, b, out, 1024)),
    }
    samples = {name: [] for name in runs}
    for _ in range(31):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(500):  # fewer than the driver's queue holds
                run()
            samples[name].append((time.perf_counter() - start) / 500 * 1e6)
    for name, times in samples.items():
        print(f"host time, {name:32} {statistics.median(times):5.2f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "- microseconds")
    gpu_times()
    host_times()
