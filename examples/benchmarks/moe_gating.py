"""topk_gating beside the same gating in torch's ops, in microseconds a call within a CUDA graph.

python moe_gating.py
"""

from functools import partial

import torch
from triton.testing import do_bench

from tilekit.moe import topk_gating

MODELS = {  # experts, top_k, scoring, groups, top_groups
    "deepseek-v3": (256, 8, "sigmoid", 8, 4),
    "deepseek-v4": (256, 6, "sqrtsoftplus", 1, 1),
    "kimi-k2": (384, 8, "sigmoid", 1, 1),
    "glm-4.5": (160, 8, "sigmoid", 1, 1),
}
TOKENS, CALLS, SCALE = (1, 32, 512, 4096, 16384), 10, 2.5


def with_torch(logits, top_k, bias, scoring, groups, top_groups):
    scores = (
        logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()
    )
    ranked = scores + bias
    if groups > 1:
        ranked = ranked.unflatten(1, (groups, -1))
        of_groups = ranked.topk(2, sorted=False).values.sum(2)
        kept = of_groups.topk(top_groups, sorted=False).indices
        is_dropped = torch.ones_like(of_groups, dtype=torch.bool).scatter_(1, kept, False)
        ranked = ranked.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    ids = ranked.topk(top_k, sorted=False).indices
    weights = scores.gather(1, ids)
    return ids, weights / weights.sum(1, keepdim=True) * SCALE


def microseconds(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            run()
    return do_bench(graph.replay, warmup=1, rep=5, return_mode="median") * 1e3 / CALLS


def main():
    ratios = []
    for model, (experts, top_k, scoring, groups, top_groups) in MODELS.items():
        bias, cells = torch.randn(experts, device="cuda") / 8, []
        options = {"bias": bias, "scoring": scoring, "groups": groups, "top_groups": top_groups}
        for tokens in TOKENS:
            logits = torch.randn(tokens, experts, device="cuda")
            ours = partial(topk_gating, logits, top_k, renormalize=True, scale=SCALE, **options)
            theirs = partial(with_torch, logits, top_k, **options)
            same = (ours()[0].sort().values == theirs()[0].sort().values).all(1)
            assert same.float().mean() > 0.999  # the rest are near ties
            times = microseconds(ours), microseconds(theirs)
            ratios.append(times[0] / times[1])
            cells.append("{:5.1f} / {:5.1f}".format(*times))
        print(f"{model:12}", *cells, sep="   ")
    print(f"tilekit / torch at {TOKENS} tokens: {min(ratios):.2f} to {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
