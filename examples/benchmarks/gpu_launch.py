"""GPU time of each example beside ct.launch, and the host time of warm calls beside their peers.

Name `gpu`, `kernels` or `moe` to run only those parts.
"""

import dataclasses
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import cuda.tile as ct
import cupy
import torch
import triton
import triton.language as tl
from numba import cuda
from triton.testing import do_bench

import tilekit
from tilekit import moe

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


ROUNDS, CALLS, WIDTH = 15, 200, 64  # fewer calls at a time than the driver's queue holds
FIRST_ROWS = 4097
"""With up to 4095 more, the rows stay within one tuning choice."""


def host_times(contenders, arguments, calls=CALLS):
    """The median over rounds. Each takes turns, on the next `calls` of the arguments."""
    samples = {name: [] for name in contenders}
    for first in range(0, len(arguments), calls):
        for name, call in contenders.items():
            batch = arguments[first : first + calls]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for args in batch:
                call(*args)
            samples[name].append((time.perf_counter() - start) / len(batch) * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def report(title, times):
    print(f"{title:28}", *(f"{name} {time:6.1f}  " for name, time in times.items()), flush=True)


def scale_tile(x, out, factor):
    ct.store(out, (ct.bid(0), 0), ct.load(x, (ct.bid(0), 0), (128, WIDTH)) * factor)


@tilekit.tile_kernel
def scale(x, out, factor):
    scale_tile(x, out, factor)


@tilekit.tile_kernel
def scale_list(arrays, factor):
    scale_tile(arrays[0], arrays[1], factor)


@dataclasses.dataclass(frozen=True)
class Operands:
    x: object
    out: object
    factor: float


@tilekit.tile_kernel
def scale_fields(operands):
    scale_tile(operands.x, operands.out, operands.factor)


@tilekit.tile_kernel
def scale_in_grid(x, out, factor, grid: tilekit.ConstantGrid):
    scale_tile(x, out, factor * grid[1])


@triton.jit
def triton_scale(x, out, factor, rows, x_stride, out_stride, WIDTH: tl.constexpr):
    row, column = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + row * x_stride + column, row < rows)
    tl.store(out + row * out_stride + column, tile * factor, row < rows)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def kernel_times():
    whole, stream, side = randn(2, 8192, WIDTH), torch.cuda.current_stream(), torch.cuda.Stream()
    counts = range(FIRST_ROWS, FIRST_ROWS + ROUNDS * CALLS)
    kernels = scale, scale_list, scale_fields, scale_in_grid
    plain, plain_list, plain_fields, plain_in_grid = (ct.kernel(own.__wrapped__) for own in kernels)
    tuned = tilekit.autotune(tilekit.Config.product(occupancy=[1, 2]))(scale)
    triton_tuned = triton.autotune([triton.Config({}, warps) for warps in (4, 8)], [])(triton_scale)

    def each_shape(first=lambda x: x, second=None):
        convert = first, second or first
        return [
            (-(-n // 128), *(f(x[:n]) for f, x in zip(convert, whole, strict=True))) for n in counts
        ]

    def in_triton(kernel):
        return lambda grid, x, out: kernel[(grid,)](x, out, 2.0, len(x), WIDTH, WIDTH, WIDTH)

    both = {
        "tilekit": lambda grid, x, out: scale[grid](x, out, 2.0),
        "autotuned": lambda grid, x, out: tuned[grid](x, out, 2.0),
        "ct.launch": lambda grid, x, out: ct.launch(stream, (grid,), plain, (x, out, 2.0)),
    }
    tritons = {"Triton": in_triton(triton_scale), "Triton, autotuned": in_triton(triton_tuned)}
    tensors = each_shape()
    bound = scale[33].bind(*tensors[0][1:], 2.0)
    one = both | tritons | {"bind": lambda grid, x, out: bound()}
    report("torch, one shape", host_times(one, tensors[:1] * len(tensors)))
    report("torch, new shapes", host_times(both | tritons, tensors))
    for title, *convert in [
        ("CuPy", cupy.asarray),
        ("Numba", partial(cuda.as_cuda_array, sync=False)),
        ("torch and CuPy", lambda x: x, cupy.asarray),
        ("DLPack", OnlyDLPack),
    ]:
        report(f"{title}, new shapes", host_times(both, each_shape(*convert)))
    for title, (ours, theirs) in {
        "a list": (
            lambda grid, x, out: scale_list[grid]([x, out], 2.0),
            lambda grid, x, out: ct.launch(stream, (grid,), plain_list, ([x, out], 2.0)),
        ),
        "a tuple": (
            lambda grid, x, out: scale_list[grid]((x, out), 2.0),
            lambda grid, x, out: ct.launch(stream, (grid,), plain_list, ((x, out), 2.0)),
        ),
        "a dataclass": (
            lambda grid, x, out: scale_fields[grid](Operands(x, out, 2.0)),
            lambda grid, x, out: ct.launch(stream, (grid,), plain_fields, (Operands(x, out, 2.0),)),
        ),
        "a ConstantGrid": (
            lambda grid, x, out: scale_in_grid[64](x, out, 2.0),
            lambda grid, x, out: ct.launch(stream, (64,), plain_in_grid, (x, out, 2.0, (64, 1, 1))),
        ),
        "a named stream": (
            lambda grid, x, out: scale[grid, side](x, out, 2.0),
            lambda grid, x, out: ct.launch(side, (grid,), plain, (x, out, 2.0)),
        ),
    }.items():
        report(f"{title}, new shapes", host_times({"tilekit": ours, "ct.launch": theirs}, tensors))


def moe_times(experts=16, top_k=2, hidden=128, most=1024):
    """The layer is so small that the GPU keeps up with the host."""
    gate_up, down = (randn(experts, n, hidden, dtype=torch.bfloat16) for n in (2 * hidden, hidden))
    x, logits = randn(most, hidden, dtype=torch.bfloat16), randn(most, experts)
    ids, weights = moe.topk_gating(logits, top_k)
    mode = moe.MoeInputMode.TOKEN_ROWS
    moe.warmup_token_counts(most, top_k, gate_up, mode, weighted=False, backward=True)
    moe.warmup_token_counts(most, top_k, gate_up, down_weights=down, backward=True)
    moe.warmup_topk_gating(logits, top_k, backward=True)
    trained = [stack.clone().requires_grad_() for stack in (gate_up, down)]

    def gating(x, logits, ids, weights):
        return moe.topk_gating(logits, top_k)[1]

    def routing(x, logits, ids, weights):
        return moe.MoeRouting(ids, experts)

    def matmul(x, logits, ids, weights, stacks=(gate_up, down)):
        return moe.routed_grouped_matmul(x, stacks[0], moe.MoeRouting(ids, experts), mode)

    def layer(x, logits, ids, weights, stacks=(gate_up, down)):
        return moe.expert_layer(x, *stacks, moe.MoeRouting(ids, experts), weights)

    def with_backward(forward, **options):
        def step(x, logits, ids, weights):
            x, logits = x.detach().requires_grad_(), logits.detach().requires_grad_()
            out = forward(x, logits, ids, weights, **options)
            torch.autograd.grad(
                out, [x, logits, *trained], torch.empty_like(out), allow_unused=True
            )

        return step

    calls = {call.__name__: call for call in (gating, routing, matmul, layer)}
    calls["gating and back"] = with_backward(gating)
    calls |= {
        f"{own.__name__} and back": with_backward(own, stacks=trained) for own in (matmul, layer)
    }
    counts = (torch.randperm(most, generator=torch.Generator().manual_seed(0)) + 1).tolist()
    new = [(x[:n], logits[:n], ids[:n], weights[:n]) for n in counts]
    with tilekit.frozen():
        for name, call in calls.items():
            times = {"new counts": host_times({name: call}, new, 32)[name]}
            repeated = [args for args in new[::32] for _ in range(32)]
            report(
                f"MoE {name}", times | {"repeated": host_times({name: call}, repeated, 32)[name]}
            )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "- microseconds")
    parts = {"gpu": gpu_times, "kernels": kernel_times, "moe": moe_times}
    for part in sys.argv[1:] or parts:
        parts[part]()
