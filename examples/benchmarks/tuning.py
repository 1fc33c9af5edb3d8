"""autotune beside ct.tune, advice beside measured times, and the tuned examples beside torch."""

import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time

os.environ["CUDA_TILE_CACHE_DIR"] = "off"

import cuda.tile as ct
import torch
from triton.testing import do_bench

import tilekit
from tuning_spaces import WORKLOADS, attention, matmul

PATIENCE = 180


def randn(shape, dtype):
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))


def split(workload, config):
    names = workload.kernel.__wrapped__.__code__.co_varnames
    return [{n: v for n, v in config.items() if (n in names) == wanted} for wanted in (True, False)]


def exhaustive_search_seconds(name):
    """It is stopped after PATIENCE seconds."""
    workload = WORKLOADS[name]
    values, kernel = workload.arguments(randn), ct.kernel(workload.kernel.__wrapped__)
    torch.cuda.synchronize()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(PATIENCE)
    start = time.perf_counter()
    with contextlib.suppress(KeyboardInterrupt):
        ct.tune.exhaustive_search(
            workload.configs,
            torch.cuda.current_stream(),
            lambda config: workload.grid(values | dict(config)),
            kernel,
            lambda config: (*values.values(), *split(workload, config)[0].values()),
            lambda config: split(workload, config)[1],
            quiet=True,
        )
    signal.alarm(0)
    return min(time.perf_counter() - start, PATIENCE)


def tune_and_measure(workload):
    """The tuner's report, and each configuration's time by Triton's timer, with its advice."""
    values = workload.arguments(randn)
    with tempfile.TemporaryDirectory() as cache:
        tilekit.jit_cache.enable(cache)  # empty, and spares the measurement a second compile
        tuned = tilekit.autotune(workload.configs)(workload.kernel)
        report = tuned[workload.grid].tune(**values)
        specs = workload.arguments(tilekit.ArraySpec)
        with tilekit.backend("cuda"):  # the search never compiled some of them
            tilekit.warmup_many(
                [(tuned.with_config(c)[workload.grid], (), specs) for c in workload.configs]
            )
        measured, launches = {}, {}
        for trial in (trial for trial in report.trials if trial.outcome != "failed"):
            constants, options = split(workload, trial.config)
            launcher = workload.kernel.replace_hints(**options)[workload.grid]
            launches[trial.config] = launcher.bind(**values, **constants)
            kinds = sorted(
                {advice.kind for advice in launcher.inspect(**specs, **constants).advice}
            )
            measured[trial.config] = [
                do_bench(launches[trial.config], 2, 10, return_mode="median"),
                kinds,
            ]
        tilekit.jit_cache.disable()
    close = [c for c, (ms, _) in measured.items() if ms < 1.15 * min(measured.values())[0]]
    rounds = [[do_bench(launches[c], 2, 10, return_mode="median") for c in close] for _ in range(5)]
    for config, times in zip(close, zip(*rounds, strict=True), strict=True):
        measured[config][0] = statistics.median(times)
    return report, measured


def searches(raw):
    walls, slow, near = {}, [], []
    for name, workload in WORKLOADS.items():
        report, measured = tune_and_measure(workload)
        best, walls[name] = min(measured.values())[0], report.seconds
        slow += [bool(kinds) for ms, kinds in measured.values() if ms > 4 * best]
        near += ["spill" in kinds for ms, kinds in measured.values() if ms <= 1.15 * best]
        raw[name] = [[dict(config), *result] for config, result in measured.items()]
        wrong = sum(trial.outcome == "disagrees" for trial in report.trials)
        print(
            f"{name:10} {len(workload.configs)} configurations in {report.seconds:.1f} s: the"
            f" choice takes {measured[report.best][0] / best:.3f} of the best, {best * 1e3:.1f} µs;"
            f" {wrong} disagree; its advice: {measured[report.best][1]}"
        )
    print(f"Advice flags {sum(slow)} of the {len(slow)} that are over 4 times slower than the best")
    print(f"and calls a spill on {sum(near)} of the {len(near)} within 1.15 of it")
    return walls


def examples():
    a, b, out = (randn((4096, 4096), "bfloat16") for _ in range(3))
    q, k, v, o = (randn((32, 4096, 128), "float16") for _ in range(4))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    pairs = {
        "matmul, 4096^3 bf16": (lambda: matmul.matmul(a, b, out), lambda: torch.mm(a, b, out=out)),
        "causal attention, 32 x 4096 x 128 f16": (
            lambda: attention.attention(q, k, v, o),
            lambda: sdpa(q[None], k[None], v[None], is_causal=True),
        ),
    }
    for name, runs in pairs.items():
        rounds = [[do_bench(run, 5, 20, return_mode="median") for run in runs] for _ in range(5)]
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"{name:38} tuned {ours:6.1f} µs, torch {theirs:6.1f}, ratio {ours / theirs:.2f}")
    print("matmul:", tilekit.benchmark(matmul.tuned_kernel[matmul.grid], a, b, out))


def main():
    print(torch.cuda.get_device_name())
    walls = searches(raw := {})
    if sys.argv[1:]:
        with open(sys.argv[1], "w") as file:
            json.dump(raw, file)
    examples()
    # It compiles on one core, so the four searches can share a machine.
    with multiprocessing.get_context("spawn").Pool(len(WORKLOADS)) as pool:
        for name, theirs in zip(
            WORKLOADS, pool.map(exhaustive_search_seconds, WORKLOADS), strict=True
        ):
            stopped = " (stopped)" * (theirs == PATIENCE)
            ratio = walls[name] / theirs
            print(f"{name:10} exhaustive_search {theirs:.1f} s{stopped}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
