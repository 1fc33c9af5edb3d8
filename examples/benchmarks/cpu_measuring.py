"""What the benchmarks of the reference backend share."""

import time
import timeit
import tracemalloc

import numpy as np

rng = np.random.default_rng(0)


def normal(dtype, *shape):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def milliseconds(run, repeats=7, clock=time.perf_counter):
    """The best run. The set-up undoes timeit's pause of the garbage collector."""
    return min(timeit.repeat(run, "import gc; gc.enable()", clock, repeats, number=1)) * 1e3


def best_in_turns(runs, turns, repeats, clock=time.perf_counter):
    """A shared machine's speed drifts."""
    rounds = [[milliseconds(run, repeats, clock) for run in runs] for _ in range(turns)]
    return [min(times) for times in zip(*rounds, strict=True)]


def mebibytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20
