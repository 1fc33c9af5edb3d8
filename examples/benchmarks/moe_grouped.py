"""grouped_matmul and its gradients, beside torch._grouped_mm, with a new row count at each call.

Both sides are eager. A time is the mean over the calls, in microseconds, host and GPU together.
    python moe_grouped.py [model ...]
"""

import statistics
import sys
import time

import torch

import tilekit
from tilekit.moe import grouped_matmul

MODELS = {  # experts, top_k, hidden, inner
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "granite-1b": (32, 8, 1024, 512),
}
CASES = [(4096, 0), (16384, 0.8)]
"""Tokens, and the Zipf exponent of the experts' popularity."""
CALLS, ROUNDS = 8, 6


def with_torch(rows, weights, ends):
    return torch._grouped_mm(rows, weights.mT, ends)


def normal(*shape, device="cuda"):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def step(function, rows, weights, ends, upstream):
    out = function(rows, weights, ends)
    return out, *torch.autograd.grad(out, (rows, weights), upstream)


def calls_for(experts, count, n, k, skew):
    """Groups are multiples of 8 rows, as torch's backward pass needs."""
    rows, upstream = normal(count, k), normal(count, n)
    weights = (normal(experts, n, k) * k**-0.5).requires_grad_()
    popularity = (torch.randperm(experts, device="cuda") + 1.0) ** -skew
    for own in range(count, count - 8 * CALLS, -8):
        sizes = torch.multinomial(popularity, own // 8, replacement=True).bincount(
            minlength=experts
        )
        ends = (8 * sizes).cumsum(0).int()
        yield rows[:own].detach().requires_grad_(), weights, ends, upstream[:own]


def microseconds(function, calls):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for call in calls:
        step(function, *call)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / len(calls) * 1e6


def medians(sides, calls):
    """The sides take turns to go first, since a GPU that has rested runs faster for a while."""
    times = {side: [] for side in sides}
    for turn in range(ROUNDS):
        for side in reversed(sides) if turn % 2 else sides:
            times[side].append(microseconds(side, calls))
    return map(statistics.median, times.values())


def shapes(models):
    for model in models:
        experts, top_k, hidden, inner = MODELS[model]
        for n, k in ((2 * inner, hidden), (hidden, inner)):
            for tokens, skew in CASES:
                yield model, (experts, tokens * top_k, n, k, skew)


def warm(models):
    with tilekit.warming():
        for _, (experts, count, n, k, _) in shapes(models):
            leaves = (
                normal(*own, device="meta").requires_grad_()
                for own in ((count, k), (experts, n, k))
            )
            ends = torch.empty(experts, dtype=torch.int32, device="meta")
            step(grouped_matmul, *leaves, ends, normal(count, n, device="meta"))


def main(models):
    with tilekit.backend("cuda"):
        warm(models)
    ratios = []
    for model, shape in shapes(models):
        calls, sides = list(calls_for(*shape)), (with_torch, grouped_matmul)
        for due, own in zip(*(step(side, *calls[0]) for side in sides), strict=True):
            assert (own - due).norm() < 4e-3 * due.norm()
        theirs, ours = medians(sides, calls)
        ratios.append(ours / theirs)
        print(f"{model:16} {shape}: torch {theirs:8.0f} tilekit {ours:8.0f} {ratios[-1]:.2f}")
    print(f"Over torch: {statistics.geometric_mean(ratios):.2f}, at most {max(ratios):.2f}.")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
