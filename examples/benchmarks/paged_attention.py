"""The tuned paged decode attention of the examples, beside torch on a contiguous cache.

Every configuration is timed with Triton's timer, to judge the choice.
    python paged_attention.py
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import tilekit
from gpu_measuring import replayed

sys.path.append(str(Path(__file__).parent.parent))
import paged_decode
from paged_decode import decode, problem

BATCHES, CONTEXTS = (1, 8, 64), (1024, 4096, 32768)


def measure(batch, context):
    q, k, v, pages, _ = args = problem([context] * batch, context)
    report = decode.tune(*args)
    keys, values = (x[pages.long()].transpose(1, 2).flatten(2, 3) for x in (k, v))
    peer = partial(scaled_dot_product_attention, q[:, :, None], keys, values, enable_gqa=True)
    torch.testing.assert_close(decode(*args), peer()[:, :, 0], atol=1e-2, rtol=2e-2)
    runs = {
        t.config: partial(decode.with_config(t.config), *args) for t in report.trials if t.seconds
    }
    close = sorted(runs, key=lambda config: replayed(runs[config], 1))[:3]
    times = {config: replayed(runs[config], 15) for config in {*close, report.best}}
    ours, best, theirs = times[report.best], min(times.values()), replayed(peer, 15)
    print(
        f"batch {batch:2} context {context:5}: torch {theirs:7.1f} tilekit {ours:7.1f} best"
        f" {best:7.1f}, tuned in {report.seconds:.1f} s to {report.best}"
    )
    return ours / best, ours / theirs


def added_by_the_tuner():
    """The host's microseconds, with a new batch at each call and a function that does nothing."""

    def nothing(q, k, v, pages, lengths, *, SPLITS=1):
        return q

    tuned = tilekit.autotune([tilekit.Config(SPLITS=1)])(nothing)
    q, k, v, pages, lengths = problem([128] * 512, 128)
    calls = [(q[:n], k, v, pages[:n], lengths[:n]) for n in range(257, 513)]

    def microseconds(function, calls):
        started = time.perf_counter()
        for args in calls:
            function(*args)
        return (time.perf_counter() - started) / len(calls) * 1e6

    return [
        min(microseconds(tuned, own) - microseconds(nothing, own) for _ in range(30))
        for own in (calls[:1] * 256, calls)
    ]


def main():
    with tilekit.warming():
        for context in CONTEXTS:
            decode(*problem([0], context, device="meta"))
    to_best, to_torch = zip(*(measure(b, c) for b in BATCHES for c in CONTEXTS), strict=True)
    print(f"{len(paged_decode.CONFIGS)} configurations. Over the best: at most {max(to_best):.3f}.")
    print(f"Over torch: {statistics.geometric_mean(to_torch):.2f}, at most {max(to_torch):.2f}.")
    print("A warm call adds {:.1f} µs, or {:.1f} with new shapes.".format(*added_by_the_tuner()))


if __name__ == "__main__":
    main()
