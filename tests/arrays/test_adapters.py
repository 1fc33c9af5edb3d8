"""DLPack, JAX, mapped arrays, streams and specs."""

import weakref

import numpy as np
import pytest
import torch

import tilekit
from small_kernels import OnlyDLPack, new_add, vectors
from tilekit import ArraySpec, TilekitError


class Copying:
    """A producer that exports a copy, and says nothing of it."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.copy().__dlpack__(**options)


def test_a_copied_export_can_only_be_read_now():
    add, (a, b, out) = new_add(), vectors()
    add[2](Copying(a), b, out)
    assert (out == a + b).all()
    with pytest.raises(TilekitError, match=r"`out`.*export is a copy"):
        add[2](a, b, Copying(out))
    with pytest.raises(TilekitError, match="`a` is exported as a copy"):
        add[2].bind(Copying(a), b, out)


def test_launchers_hold_their_stream():
    class Stream:
        ptr = 0x1234

    stream = Stream()
    alive, bound = weakref.ref(stream), new_add()[2, stream].bind(*vectors())
    del stream
    assert alive()
    del bound
    assert not alive()


def test_a_spec_answers_what_wrappers_ask():
    array = np.zeros((3, 4), np.float16).T
    spec, tensor = ArraySpec((4, 3), "float16", strides=(1, 4)), torch.from_numpy(array)
    for name in ("ndim", "size", "itemsize", "nbytes", "shape", "dtype"):
        assert getattr(spec, name) == getattr(array, name)
    for name in ("dim", "numel", "element_size", "stride", "size", "is_contiguous", "__len__"):
        assert getattr(spec, name)() == getattr(tensor, name)()
    assert (spec.size(-1), spec.stride(1)) == (3, 4)


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.mark.gpu
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_read_and_never_written(jax, platform, dtype):
    x = jax.device_put(jax.numpy.ones(32, dtype), jax.devices(platform)[0])
    out = torch.zeros(32, dtype=getattr(torch, dtype), device=platform.replace("gpu", "cuda"))
    new_add()[2](x, x, out)
    assert (out == 2).all()
    with pytest.raises(TilekitError, match="`out` is a JAX array, which is immutable"):
        new_add()[2](x, x, x)
    with pytest.raises(TilekitError, match="`a` is a JAX tracer"):
        jax.jit(lambda traced: new_add()[2](traced, x, out))(x)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack], ids=["jax", "dlpack"])
def test_work_pending_on_a_jax_array_is_waited_for(jax, wrap):
    @jax.jit
    def slow(a, value):
        for _ in range(30):
            a = jax.numpy.tanh(a @ a)
        return a[0, :32] * 0 + value

    add, a, out = new_add(), jax.numpy.ones((4096, 4096)), torch.zeros(32, device="cuda")
    for value in (1.0, 2.0, 3.0):
        add[2](wrap(x := slow(a, value)), wrap(x), out)
        assert (out == 2 * value).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mapped_array", "managed_array"])
def test_numbas_mapped_arrays_run_on_the_gpu_unless_beside_host_arrays(kind):
    add, make = new_add(), getattr(pytest.importorskip("numba.cuda"), kind)
    a, out = make(48, np.float32), make(32, np.float32)
    a[:] = 1
    with tilekit.backend("cuda"):
        add[2].warmup(*vectors())
    with tilekit.frozen():
        add[2](a[16:], torch.ones(32, device="cuda"), out)
    assert out.tolist() == [2] * 32
    add[2](a, np.full(32, 2, np.float32), out)
    assert out.tolist() == [3] * 32


@pytest.mark.gpu
def test_a_generic_torch_stream():
    add, stream = new_add(), torch.Stream("cuda")
    a, b, out = torch.ones(3, 32, device="cuda")
    add[2](a, b, out), torch.cuda._sleep(1), a.fill_(1), torch.cuda.synchronize()
    with stream:
        torch.cuda._sleep(200_000_000)
        a.fill_(5)
    add[2, stream](a, b, out)
    stream.synchronize()
    assert (out == 6).all()
