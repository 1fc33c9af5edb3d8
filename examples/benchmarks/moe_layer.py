"""A whole expert layer on one GPU, and routing alone. Models, tiles and timing are the yardstick's.

tilekit's time includes its routing. Triton's routing is not timed, and each of its two GEMMs uses
the tile that is fastest for it.
    python moe_layer.py [model ...]
"""

import sys
import time

import torch
import triton
import triton.language as tl

from gpu_measuring import replayed
from moe_yardstick import (
    CASES,
    FP8_TOLERANCE,
    MODELS,
    TRITON_TILES,
    Table,
    random_routes,
    timed,
    with_triton,
)
from tilekit.moe import Fp8Weights, MoeRouting, expert_layer


@triton.jit
def swiglu(rows, out, INNER: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    gate = tl.load(rows + row * 2 * INNER + columns, columns < INNER).to(tl.float32)
    up = tl.load(rows + (row * 2 + 1) * INNER + columns, columns < INNER).to(tl.float32)
    tl.store(
        out + row * INNER + columns, (gate * tl.sigmoid(gate) * up).to(tl.bfloat16), columns < INNER
    )


@triton.jit
def weighted_sum(rows, scales, out, HIDDEN: tl.constexpr, TOP_K: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        total += tl.load(rows + route * HIDDEN + columns).to(tl.float32) * tl.load(scales + route)
    tl.store(out + token * HIDDEN + columns, total.to(tl.bfloat16))


def fastest_gemm(x, weights, ids, top_k):
    runs = [with_triton(x, weights, ids, top_k, *tile) for tile in TRITON_TILES]
    expected = runs[0]().float()
    return min(runs, key=lambda run: timed(run, expected))


def triton_layer(x, gate_up, down, ids, scales):
    (tokens, top_k), (_, hidden, inner) = ids.shape, down.shape
    activated, out = x.new_empty(ids.numel(), inner), torch.empty_like(x)
    width = min(1024, triton.next_power_of_2(inner))
    first = fastest_gemm(x, gate_up, ids.flatten(), top_k)

    def activate():
        swiglu[len(activated), triton.cdiv(inner, width)](first(), activated, inner, width)

    activate()
    second = fastest_gemm(activated, down, ids.flatten(), 1)

    def run():
        activate()
        weighted_sum[tokens, hidden // 1024](second(), scales, out, hidden, top_k)
        return out

    return run


def measure_layer(stacks, in_fp8, ids, scales):
    experts, _, hidden = stacks[0].shape
    x = torch.randn(len(ids), hidden, device="cuda", dtype=torch.bfloat16) / hidden**0.5
    peer = triton_layer(x, *stacks, ids.long(), scales)
    expected = peer().float()

    def ours(weights):
        return lambda: expert_layer(x, *weights, MoeRouting(ids, experts), scales)

    if len(ids) == 1:
        print(
            "host time of an eager call: triton {:.0f} tilekit {:.0f}".format(
                *map(host_time, (peer, ours(stacks)))
            )
        )
    # Both sides round to bf16 three times, at different places.
    times = timed(ours(stacks), expected, 1e-2), timed(ours(in_fp8), expected, FP8_TOLERANCE)
    return {"triton": timed(peer, expected)}, *times


def host_time(run, calls=40):
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return min(times)


def measure_routing(tokens):
    ids = torch.rand(tokens, 256, device="cuda").topk(8).indices.int()
    return replayed(lambda: MoeRouting(ids, 256))


def main(models):
    table = Table()
    for tokens in (16, 512, 4096):
        print(f"routing, top_k 8, 256 experts, {tokens:5} tokens: {measure_routing(tokens):.1f}")
    for model in models or MODELS:
        experts, top_k, n, k = MODELS[model]
        stacks = [
            torch.randn(experts, *shape, device="cuda", dtype=torch.bfloat16)
            for shape in ((n, k), (k, n // 2))
        ]
        in_fp8 = list(map(Fp8Weights.quantize, stacks))
        for tokens, skew in CASES:
            scales, ids = random_routes(tokens, experts, top_k, skew)
            times = measure_layer(stacks, in_fp8, ids, scales)
            table.add((model, tokens, skew), *times, 1.5 * n * k, ids)
    table.close()


if __name__ == "__main__":
    main(sys.argv[1:])
