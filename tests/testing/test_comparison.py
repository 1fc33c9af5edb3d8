"""Comparing a program's launches on the GPU with the reference backend."""

import re
from functools import partial

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from tilekit.core import modes
from tilekit.testing import rounding
from tilekit.tuning.tolerance import Tolerance


@tilekit.tile_kernel
def softmax_gradient(y, dy, dx):
    row = (ct.bid(0), 0)
    p, g = ct.load(y, row, (1, 256)), ct.load(dy, row, (1, 256))
    ct.store(dx, row, p * (g - ct.sum(p * g)))


@pytest.mark.parametrize("cancels", [True, False])
def test_rounding_noise_covers_cancellation_and_little_else(cancels):
    rng = np.random.default_rng(0)
    y = rng.dirichlet(np.ones(256), 64).astype(np.float32)
    dy = np.ones_like(y) if cancels else rng.standard_normal(y.shape, np.float32)

    def gradient(*observers):
        with modes.changed(observers=observers):
            softmax_gradient[64](y, dy, dx := np.zeros_like(y))
        return dx

    ours, other = gradient(), y * (dy - (y * dy).cumsum(1)[:, -1:])  # added up one by one
    noise = rounding.noise(ours, [gradient(partial(rounding.Jitter, way)) for way in (1, -1)])
    assert (Tolerance().excess(ours, other) <= noise).all()
    if cancels:
        assert Tolerance().excess(ours, other).any()
    assert (Tolerance().excess(ours, other + y * 1e-4) > noise).any()


def test_without_a_gpu_it_says_so(python):
    command = "-m", "tilekit", "run", "--compare", "script.py"
    result = python(*command, script="print(1)", check=False, CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (
        2,
        "",
    ) and "--compare needs a GPU" in result.stderr


PROGRAM = """
import cuda.tile as ct, torch, tilekit
@ct.kernel
def softmax(x, y):
    e = ct.exp(ct.load(x, (ct.bid(0), 0), (1, 1024)))
    ct.store(y, (ct.bid(0), 0), e / ct.sum(e))
@ct.kernel
def gradient(y, dy, dx):
    p, g = ct.load(y, (ct.bid(0), 0), (1, 1024)), ct.load(dy, (ct.bid(0), 0), (1, 1024))
    ct.store(dx, (ct.bid(0), 0), p * (g - ct.sum(p * g)))
@tilekit.tile_kernel
def bump(x):
    ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (1024,)) + 1)
@ct.kernel
def ticket(counter, out):
    ct.store(out, (ct.bid(0),), ct.atomic_add(counter, 0, 1))
@ct.kernel
def peek(x, out):
    ct.store(out, (0,), ct.gather(x, ct.arange(8, dtype=ct.int32), check_bounds=False))
@ct.kernel
def slow(x, n):
    for _ in range(n):
        ct.store(x, (0,), ct.load(x, (0,), ()) + 1)
def launch(kernel, blocks, *args):
    ct.launch(torch.cuda.current_stream(), (blocks,), kernel, args)
    return args[-1]
class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := launch(softmax, len(x), x.detach(), torch.empty_like(x)))
        return y
    @staticmethod
    def backward(ctx, dy):
        y = ctx.saved_tensors[0].detach()
        return launch(gradient, len(y), y, dy.contiguous(), torch.empty_like(y))
def test_sound():
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        Softmax.apply(torch.randn(64, 1024, device="cuda", requires_grad=True)).sum().backward()
    small, large = torch.zeros(1024, device="cuda"), torch.zeros(1 << 20, device="cuda")
    for _ in range(3):
        bump[1](small)
    bump[1].bind(small)()
    bump[1024](large)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bump[2](large[:2048])
    graph.replay()
    assert (small == 4).all() and large.sum() == len(large) + 2048
    launch(ticket, 4096, *(torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1, 4096)))
    launch(slow, 1, small, 10**6)
def test_unsound():
    launch(peek, 1, torch.arange(8.0, device="cuda")[:5], torch.zeros(8, device="cuda"))
if __name__ == "__main__":
    test_sound()
"""


@pytest.mark.gpu
def test_tilekit_run_compares(python):
    budget = "--compare-mib", "2", "--compare-seconds", "4"
    stderr = python(
        "-m", "tilekit", "run", "--compare", *budget, "script.py", script=PROGRAM
    ).stderr
    for line in [
        r"within 2 MiB for a launch and 4 s for a kernel",
        r"softmax .*: 1 launch\(es\), 1 distinct: 1 agree; 0 finding",
        r"gradient .*: 1 agree within rounding noise;",
        r"bump .*: 6 launch.*3 distinct: 1 agree, 1 left out \(captured.*, 1 left out \(over 2 MiB",
        r"ticket .*`out` depends on the order of blocks",
        r"slow .*1 left out \(over 4 s\)",
    ]:
        assert re.search(line, stderr), stderr


@pytest.mark.gpu
def test_the_plugin_compares_under_xdist(python):
    command = "-m", "pytest", "-p", "pytest_tilekit", "--tilekit-compare", "-n2", "script.py"
    result = python(*command, "--tilekit-compare-seconds=4", script=PROGRAM, check=False)
    assert result.returncode == 1 and "2 passed" in result.stdout, result.stdout
    for line in [
        r"out-of-bounds: an unchecked index",
        r"3 of 8 elements of `out` differ",
        r"peek .*1 DIFFER; 1 finding",
        r"8 distinct launch\(es\) of 6 kernel\(s\): 4 agree, 1 differ, 3 left out",
    ]:
        assert re.search(line, result.stdout), result.stdout
