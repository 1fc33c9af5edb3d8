"""Comparing a program's launches on the GPU with the reference backend."""

import re
from functools import partial

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from tilekit.core import modes
from tilekit.emulation.patches import Patches
from tilekit.launcher import describe
from tilekit.testing import rounding
from tilekit.testing.comparison import Comparison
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


@tilekit.tile_kernel
def double(x, out):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (16,)) * 2)


@tilekit.tile_kernel
def take_ticket(counter, out):
    ct.store(out, (ct.bid(0),), ct.atomic_add(counter, 0, 1))


def compared(launcher, *args, writes, obstacle=None, mib=1, seconds=60):
    """Compares a launch with `writes`, a NumPy function that takes the place of the other side."""
    comparison, launch = Comparison(mib, seconds, None), describe(launcher, args, {})
    calls = []
    for _ in range(2):
        comparison.compare(launch, lambda: calls.append(calls or writes(*args)), obstacle)
    (tally,) = comparison.tallies.values()
    assert (len(calls), tally.launches, tally.outcomes.total()) == (2, 2, 1)
    return next(iter(tally.outcomes)), tally.difference


def doubled(x, out):
    out[:] = x * 2


def test_equal_results_agree_and_a_repeat_is_not_compared_again():
    x = np.arange(64, dtype=np.float32)
    assert compared(double[4], x, x * 0, writes=doubled) == ("agree", None)


def test_an_input_that_the_launch_overwrites_is_copied_first():
    x = np.arange(64, dtype=np.float32)
    assert compared(double[4], x, x, writes=doubled) == ("agree", None)


def test_a_difference_names_its_element_and_its_block():
    def with_a_fault(x, out):
        out[:] = x * 2
        out[37] = -1

    x = np.arange(64, dtype=np.float32)
    outcome, text = compared(double[4], x, x * 0, writes=with_a_fault)
    assert outcome == "DIFFER" and "1 of 64 elements of `out`" in text
    assert "(37,): 74.0 on the reference backend, -1.0 on the GPU; written by block (2," in text


def test_sums_in_another_order_agree_within_noise():
    def one_by_one(y, dy, dx):
        dx[:] = y * (dy - (y * dy).cumsum(1)[:, -1:])

    y = np.random.default_rng(0).dirichlet(np.ones(256), 64).astype(np.float32)
    outcome, _ = compared(softmax_gradient[64], y, np.ones_like(y), y * 0, writes=one_by_one)
    assert outcome == "agree within rounding noise"


def test_a_result_that_depends_on_the_order_of_blocks_is_left_out():
    def shuffled(counter, out):
        counter[0], out[:] = len(out), np.roll(np.arange(len(out)), 3)

    outcome, _ = compared(take_ticket[8], np.int32([0]), np.zeros(8, np.int32), writes=shuffled)
    assert outcome == "left out (`out` depends on the order of blocks)"


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"mib": 1e-4}, "over 0.0001 MiB"),
        ({"seconds": 0}, "over 0 s"),
        ({"obstacle": "why"}, "why"),
    ],
)
def test_a_launch_that_is_left_out_still_runs(limits, reason):
    x, out = np.ones(64, np.float32), np.zeros(64, np.float32)
    assert compared(double[4], x, out, writes=doubled, **limits)[0] == f"left out ({reason})"
    assert (out == 2).all()


def test_a_hook_sees_plain_bound_and_tuned_launches_until_it_is_removed():
    x, seen = np.ones(16, np.float32), []

    def hook(launch, submit):
        seen.append(launch.arguments.key.options)
        submit()

    with modes.hooked(hook):
        double[1](x, x)
        double[1].bind(x, x)()
        tilekit.autotune([{"occupancy": 2}])(double)[1](x, x)
    double[1](x, x)
    assert seen == [{}, {}, {"occupancy": 2}] and (x == 16).all()


def test_installing_patches_only_cutile_and_passes_host_launches_on():
    x, comparison, plain = np.ones(16, np.float32), Comparison(1, 60, None), ct.launch
    with Patches() as patches:
        comparison.install(patches)
        double[1](x, x)
        assert ct.launch is not plain and len(modes.hooks) == 1
    assert (x == 2).all() and not comparison.tallies and ct.launch is plain and not modes.hooks
