"""Everyday CuPy, with NumPy standing in."""

import importlib.util
import sys

import numpy as np
import pytest

from emulated import without_real_cupy
from tilekit import TilekitError
from tilekit.emulation import plain_cutile_on_cpu


@pytest.fixture
def cp(monkeypatch):
    without_real_cupy(monkeypatch)
    with plain_cutile_on_cpu("sm_90"):
        yield importlib.import_module("cupy")
    assert not [name for name in sys.modules if name.startswith("cupy")]


def test_every_result_is_an_array_of_the_device(cp):
    x = cp.arange(6, dtype=cp.float32).reshape(2, 3)
    results = (
        x.sum(),
        x[1, 2],
        x.argmax(),
        cp.linalg.norm(x[0, :2]),
        (x @ x.T)[0, 0],
        x[0].dot(x[0]),
    )
    assert [result.get().item() for result in results] == [15, 5, 5, 1, 5, 5]
    others = cp.concatenate([x, x]), *cp.linalg.qr(x), cp.add.reduce(x), np.mean(x), x.astype(int)
    assert all(isinstance(other, cp.ndarray) for other in others)
    assert type(cp.asnumpy(x)) is type(x.get()) is np.ndarray
    assert (f"{x.mean():.1f}", str(x[0]), bool(cp.allclose(x, x))) == ("2.5", "[0. 1. 2.]", True)
    cp.testing.assert_array_equal(x, x.get())


def test_the_host_and_the_device_share_no_memory(cp):
    x = cp.asarray(host := np.zeros(2))
    x += 1
    x.get()[:] = 5
    assert host.tolist() == [0, 0] and x.tolist() == [1, 1] and cp.asarray(x) is x
    x.set(host)
    assert not x.any() and x[1:].data.ptr == x.data.ptr + 8
    assert (cp.get_array_module(x), cp.get_array_module(host)) == (cp, np)


def test_samplers_take_a_dtype_and_a_seed(cp):
    def draw():
        cp.random.seed(1)
        own = cp.random.default_rng(2).standard_normal(2, dtype=cp.float32)
        uniform = cp.random.uniform(1, 2, 2, dtype=cp.float32)
        return cp.stack([cp.random.randn(2, dtype=cp.float32), uniform, own])

    assert draw().dtype == np.float32 and (draw() == draw()).all()
    assert cp.random.randint(0, 5, 3, dtype=cp.int8).dtype == np.int8


def test_devices_streams_and_events(cp):
    from cupy.cuda import runtime

    with cp.cuda.Device(0) as device, cp.cuda.Stream(non_blocking=True) as stream:
        start, end = stream.record(), stream.record()
        device.synchronize()
    assert cp.cuda.get_elapsed_time(start, end) >= 0 and cp.ones(1).device == device
    assert device.compute_capability == "90" and runtime.getDeviceProperties(0)["major"] == 9
    assert device.attributes["MultiProcessorCount"] == 8


def test_what_is_not_served_says_so(cp):
    for call in (
        lambda: cp.RawKernel("", "k"),
        lambda: cp.cuda.nccl,
        cp.cuda.Stream().begin_capture,
    ):
        with pytest.raises(TilekitError, match="not served"):
            call()
    with pytest.raises(ImportError, match="cupyx.scipy is not served"):
        import cupyx.scipy  # noqa: F401


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_driver_is_asked_only_when_an_installed_cupy_is_imported(
    has_gpu, tmp_path, monkeypatch
):
    (tmp_path / "cupy.py").write_text("is_installed = True")
    monkeypatch.syspath_prepend(tmp_path)
    without_real_cupy(monkeypatch)
    asked = []
    monkeypatch.setattr("tilekit.driver.has_device", lambda: asked.append(1) or has_gpu)
    with plain_cutile_on_cpu():
        assert importlib.util.find_spec("cupy") and not asked
        import cupy
    sys.modules.pop("cupy", None)
    assert asked == [1] and hasattr(cupy, "is_installed") == has_gpu
