"""cuTile's export, Triton's timer and NVIDIA's bindings, in a program that has no GPU."""

import cuda.tile as ct
import pytest
import torch
from cuda.tile.compilation import CallingConvention, KernelSignature

from tilekit.emulation import plain_cutile_on_cpu

RUN = "-m", "tilekit", "run", "script.py"
TIMED = """
    import triton.testing
    calls = []
    assert triton.testing.do_bench(lambda: calls.append(0), rep=500) > 0 and len(calls) == 2
    assert len(triton.testing.do_bench_cudagraph(list, quantiles=[0.5, 0.2, 0.8])) == 3
"""


@ct.kernel
def fill(x, value, TILE: ct.Constant[int]):
    ct.store(x, (0, 0), ct.full((1, TILE), value, x.dtype))


def signature():
    args = torch.ones(3, 32, device="cuda")[:, :17], 16, 8
    return KernelSignature.from_kernel_args(fill, args, CallingConvention.cutile_python_v1())


def test_a_signature_comes_from_emulated_tensors():
    with plain_cutile_on_cpu():
        x, value, tile = signature().parameters
    assert (x.stride_constant, x.stride_divisible_by, x.shape_divisible_by) == (
        (None, 1),
        (4, 1),
        (1, 1),
    )
    assert (x.base_addr_divisible_by, value.dtype, tile.value) == (16, ct.int32, 8)


@pytest.mark.gpu
def test_that_signature_is_cutiles_own():
    real = signature()
    with plain_cutile_on_cpu():
        assert signature().symbol == real.symbol


def test_tritons_timers_run_on_the_host(python, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "testing.py").write_text("do_bench = do_bench_cudagraph = None")
    (tmp_path / "triton" / "__init__.py").write_text("from . import testing")
    assert "the interpreter's" in python(*RUN, script=TIMED).stderr


@pytest.mark.gpu
def test_tritons_interpreter_takes_emulated_tensors(python):
    pytest.importorskip("triton")
    script = """
    import torch, triton, triton.language as tl
    @triton.jit
    def negate(x):
        tl.store(x + tl.arange(0, 4), -tl.load(x + tl.arange(0, 4)))
    negate[(1,)](x := torch.ones(4, device="cuda"))
    assert x.is_cuda and x.tolist() == [-1] * 4
    """
    python(*RUN, script=script + TIMED, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")


def test_the_bindings_say_that_they_are_not_served(python, tmp_path):
    (bindings := tmp_path / "cuda" / "bindings").mkdir(parents=True)
    (bindings / "__init__.py").write_text("")
    (bindings / "driver.py").write_text("class CUresult: ...\ndef cuInit(flags): ...")
    script = "from cuda.bindings import driver; driver.CUresult(); driver.cuInit(0)"
    result = python(*RUN, script=script, check=False, CUDA_VISIBLE_DEVICES="")
    assert "cuda.bindings.driver.cuInit is not served on the CPU" in result.stderr
