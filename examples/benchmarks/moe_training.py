"""The layer's forward and backward pass beside torch._grouped_mm's, and its fused variants.

    python moe_training.py [training] [variants]

Both sides build their own routing. Times are medians with L2 flushed, in microseconds.
"""

import statistics
import sys
from functools import partial

import torch

from gpu_measuring import captured, median_time
from tilekit.moe import Activation, MoeRouting, expert_layer

MODELS = {  # experts, top_k, hidden, inner
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "granite-1b": (32, 8, 1024, 512),
}
CLAMPED = {"limit": 7.0, "alpha": 1.702, "offset": 1.0}


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def problem(model, tokens, skew=0.0):
    """Expert `e` is chosen in proportion to `(e + 1) ** -skew`."""
    experts, top_k, hidden, inner = MODELS[model]
    popularity = torch.arange(1, experts + 1, device="cuda") ** -skew
    ids = torch.multinomial(popularity.expand(tokens, -1), top_k)
    x, scales = normal(tokens, hidden) * hidden**0.5, torch.rand(tokens, top_k, device="cuda")
    return ids, x, normal(experts, 2 * inner, hidden), normal(experts, hidden, inner), scales


def with_tilekit(ids, x, gate_up, down, scales, **options):
    return expert_layer(x, gate_up, down, MoeRouting(ids, len(down)), scales, **options)


def with_grouped_mm(ids, x, gate_up, down, scales):
    owners, routes = ids.flatten().sort()
    every = torch.arange(len(down), device="cuda")
    offsets = torch.searchsorted(owners, every, right=True, out_int32=True)
    both = torch._grouped_mm(x[routes // ids.shape[1]], gate_up.mT, offsets)
    activated = torch.nn.functional.silu(both[:, : down.shape[2]]) * both[:, down.shape[2] :]
    rows = torch._grouped_mm(activated, down.mT, offsets)[routes.argsort()]
    return (rows.unflatten(0, ids.shape) * scales.to(x.dtype).unsqueeze(2)).sum(1)


def measure_step(layer, ids, leaves):
    """Its time, the MiB that it keeps between the passes, and its gradients."""

    def step():
        return torch.autograd.grad(layer(ids, *leaves), leaves, leaves[0].detach())

    gradients, before = step(), torch.cuda.memory_allocated()
    out = layer(ids, *leaves)
    kept = torch.cuda.memory_allocated() - before >> 20
    del out
    return median_time(step), kept, gradients


def training():
    times, memories = [], []
    for model in MODELS:
        for tokens, skew in ((4096, 0.0), (16384, 0.8)):
            ids, *leaves = problem(model, tokens, skew)
            leaves = [leaf.requires_grad_() for leaf in leaves]
            ours, peer = (measure_step(f, ids, leaves) for f in (with_tilekit, with_grouped_mm))
            for mine, theirs in zip(ours[2], peer[2], strict=True):
                assert (mine - theirs).float().norm() < 0.02 * theirs.float().norm()
            times.append(ours[0] / peer[0])
            memories.append(ours[1] / peer[1])
            print(
                f"{model:16} {tokens:5} skew {skew} ours {ours[0]:6.0f} grouped_mm {peer[0]:6.0f}"
                f" ratio {times[-1]:.2f}; MiB kept {ours[1]} and {peer[1]}"
            )
    for name, ratios in (("time", times), ("memory", memories)):
        mean = statistics.geometric_mean(ratios)
        print(f"{name} over grouped_mm: geometric mean {mean:.2f}, worst {max(ratios):.2f}")


def variant_times(tokens):
    ids, x, gate_up, down, scales = problem("qwen3-30b-a3b", tokens)
    plain, turned = (x, gate_up, down), (x, gate_up.mT.contiguous().mT, down.mT.contiguous().mT)
    biases = {"gate_up_bias": normal(*gate_up.shape[:2]), "down_bias": normal(*down.shape[:2])}
    ungated = x, gate_up[:, : down.shape[2]].contiguous(), down
    variants = {
        "swiglu": (plain, {}),
        "gelu": (plain, {"activation": Activation("gelu_tanh")}),
        "clamped": (plain, {"activation": Activation(**CLAMPED)}),
        "interleaved": (plain, {"activation": Activation(interleaved=True)}),
        "relu2": (ungated, {"activation": Activation("relu2", gated=False)}),
        "biases": (plain, biases),
        "transposed": (turned, {}),
        "fp16": ([array.half() for array in plain], {}),
        "gpt-oss": (turned, biases | {"activation": Activation(interleaved=True, **CLAMPED)}),
    }
    graphs = {
        name: captured(partial(with_tilekit, ids, *arrays, scales, **options))
        for name, (arrays, options) in variants.items()
    }
    # In turns, since the GPU slows down as it warms up.
    turns = [
        {name: median_time(graph.replay, 6) for name, graph in graphs.items()} for _ in range(5)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in graphs}


def variants(token_counts=(1, 32, 256, 512, 2048, 4096)):
    for tokens in token_counts:
        times = variant_times(tokens)
        plain = times.pop("swiglu")
        ratios = (f"{name} {time / plain:.2f}" for name, time in times.items())
        print(f"{tokens:5} tokens: swiglu {plain:.1f};", *ratios)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for name in sys.argv[1:] or ("training", "variants"):
        {"training": training, "variants": variants}[name]()
