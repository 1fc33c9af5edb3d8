"""What the benchmarks on the GPU share. Times are medians with L2 flushed, in microseconds."""

import torch
from triton.testing import do_bench


def median_time(run, milliseconds=40):
    return do_bench(run, warmup=milliseconds / 8, rep=milliseconds, return_mode="median") * 1e3


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph


def replayed(run, milliseconds=15):
    return median_time(captured(run).replay, milliseconds)
