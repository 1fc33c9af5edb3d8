"""Programs written for plain cuTile, run with no changes and no GPU."""

import os
import sys
import threading
import time

import cuda.tile as ct
import numpy as np
import pytest
import torch
import torch._dynamo  # which sets an environment variable of its own
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilekit
from small_kernels import add_body
from tilekit.emulation import plain_cutile_on_cpu

PLAIN = """
    import sys
    assert "torch" not in sys.modules
    import cuda.tile as ct, torch

    @ct.kernel
    def total(x, out, TILE: ct.Constant[int]):
        tile = ct.load(x, (0,), (TILE,))
        ct.store(out, (0,), ct.sum(tile * (ct.arange(TILE, dtype=ct.int32) < x.shape[0])))

    def run():
        x, out = torch.ones(5, device="cuda"), torch.zeros(1).cuda()
        assert torch.cuda.is_available() and x.is_cuda and (x + out).device.type == "cuda"
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            ct.launch(stream, (1,), total, (x, out, 8))
        torch.cuda.synchronize()
        return out.cpu().item()

    def test_it():
        assert run() == 5

    if __name__ == "__main__":
        print(run(), sys.argv[1:])
        sys.exit(3)
"""


def test_tilekit_run(python):
    result = python("-m", "tilekit", "run", "script.py", "--flag", script=PLAIN, check=False)
    assert (result.stdout, result.returncode) == ("5.0 ['--flag']\n", 3), result.stderr
    checked = python("-m", "tilekit", "run", "--sanitize", "script.py", check=False)
    assert "undetermined padding" in checked.stderr and checked.returncode == 1
    assert "does not exist" in python("-m", "tilekit", "run", "missing.py", check=False).stderr


def test_numpy_stands_in_for_cupy(python):
    script = """
        import cuda.tile as ct, cupy as cp
        @ct.kernel
        def mark(out):
            ct.store(out, (1,), 7)
        ct.launch(cp.cuda.get_current_stream(), (1,), mark, (out := cp.zeros(2, cp.int32),))
        print(cp.asnumpy(out))
    """
    result = python("-m", "tilekit", "run", "script.py", script=script, CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "[0 7]\n"


def test_the_pytest_option(python):
    command = "-m", "pytest", "-p", "pytest_tilekit", "--tilekit-cpu", "script.py"
    assert "1 passed" in python(*command, script=PLAIN).stdout


def test_everything_is_undone():
    def state():
        patched = ct.launch, ct.tune.exhaustive_search, torch.cuda.Stream, threading.Thread.start
        return patched, dict(os.environ), list(sys.meta_path), torch.cuda.is_available

    before = state()
    with pytest.raises(ZeroDivisionError), plain_cutile_on_cpu():
        tensor = torch.ones(1, device="cuda")
        assert state() != before and tensor.is_cuda
        raise ZeroDivisionError
    assert state() == before and not tensor.is_cuda


def test_tuning_takes_the_first_configuration_that_works():
    with plain_cutile_on_cpu():
        a, b, out = torch.ones(3, 16, device="cuda:0")
        result = ct.tune.exhaustive_search(
            [3, 16, 32],
            torch.cuda.current_stream(),
            lambda tile: (1,),
            ct.kernel(add_body),
            lambda tile: (a, b, out, tile),
            lambda tile: {"occupancy": 2},
        )
    assert (result.best.config, [failure[0] for failure in result.failures]) == (16, [3])
    assert (out == 2).all()


def test_tuning_under_the_sanitizer_checks_every_configuration():
    @ct.kernel
    def fill(out, TILE: ct.Constant[int]):
        ct.store(out, (ct.bid(0),), ct.ones((TILE,), ct.float32))

    def search(*tiles):
        out = torch.zeros(32, device="cuda")
        return ct.tune.exhaustive_search(tiles, None, lambda _: (2,), fill, lambda t: (out, t))

    with plain_cutile_on_cpu():
        assert search(16, 32).best.config == 16
        with tilekit.sanitize():
            assert [found.config for found in search(3, 16, 8).successes] == [16, 8]
            with pytest.raises(
                tilekit.SanitizerError, match="(?s)wholly outside.*configuration 32"
            ):
                search(16, 32)


def test_host_memory_in_a_launch_warns():
    with plain_cutile_on_cpu():
        a, out = torch.ones(16, device="cuda"), torch.zeros(16)
        with pytest.warns(RuntimeWarning, match="host memory for `b`, `out`") as warned:
            ct.launch(None, (1,), ct.kernel(add_body), (a, np.ones(16, "f4"), out, 16))
    assert warned[0].filename == __file__ and (out == 2).all()


def test_timings_are_said_once_to_be_the_interpreters(capsys):
    def timed():
        started = time.perf_counter()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    with plain_cutile_on_cpu():
        torch.cuda.synchronize()
        assert not capsys.readouterr().err
        timed(), timed()
    with plain_cutile_on_cpu():
        torch.cuda.Event().elapsed_time(torch.cuda.Event())
    assert capsys.readouterr().err.count("the interpreter's") == 2


def test_torch_rounds_as_on_a_gpu(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with plain_cutile_on_cpu():
        x = torch.full((1, 1), 1 + 2**-12, device="cuda")
        assert (x @ x).item() == 1
        q = torch.ones(1, 1, 2, 8, device="cuda", dtype=torch.float16)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, q, q), q)


def test_torch_keeps_its_two_devices_apart():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.full((1,), 2.0, device=grad.device)

    with plain_cutile_on_cpu():
        host = torch.zeros(2)
        moved = host.to("cuda").add_(1)
        assert not host.is_cuda and not host.any() and moved.cuda() is moved
        assert not moved.cpu().is_cuda and host.to(moved).is_cuda
        assert torch.nn.Linear(2, 2).cuda().weight.is_cuda
        x = torch.rand(2, device="cuda", generator=torch.Generator("cuda"), requires_grad=True)
        Doubled.apply(x).sum().backward()
        assert x.grad.tolist() == [2, 2]
        found = []
        thread = threading.Thread(target=lambda: found.append(torch.ones(1, device=0).is_cuda))
        thread.start(), thread.join()
        assert found == [True]
