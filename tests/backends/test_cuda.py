"""Device arrays, streams, graphs and lifetimes, on a real GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
import torch

import tilekit
from small_kernels import OnlyDLPack, add_body, copy2d, new_add, sum_list, vectors
from tilekit import CutileContext, RecompileError, TilekitError, tile_kernel

pytestmark = pytest.mark.gpu
DELAY = 200_000_000  # cycles: a tenth of a second


def tensors(length=32):
    return [torch.from_numpy(array).cuda() for array in vectors(length)]


class OnlyInterface:
    def __init__(self, tensor, stream=None, read_only=False):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {
            "version": 3,
            "stream": stream,
            "data": (tensor.data_ptr(), read_only),
        }


def delayed(stream, work):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY)
        work()


@pytest.fixture(scope="module")
def add():
    """Warm, as are torch's kernels that the tests use: a first load synchronises the device."""
    kernel, (a, b, out) = new_add(), tensors()
    kernel[2](a, b, out)
    a.fill_(1), a.clone(), torch.cuda._sleep(1), a + b
    return kernel


@pytest.mark.parametrize("backend", ["cuda", "reference"])
@pytest.mark.parametrize("library", ["torch", "cupy", "numba", "dlpack", "interface"])
def test_every_library(library, backend):
    wrap = {
        "torch": lambda x: x,
        "cupy": lambda x: pytest.importorskip("cupy").asarray(x),
        "numba": lambda x: pytest.importorskip("numba.cuda").as_cuda_array(x),
        "dlpack": OnlyDLPack,
        "interface": OnlyInterface,
    }[library]
    x, out = torch.rand(7, 9, device="cuda"), torch.zeros(9, 12, device="cuda")
    with tilekit.backend(backend):
        copy2d[3, 2](wrap(x.T), wrap(out[:, 1:8]))
    assert torch.equal(out[:, 1:8], x.T) and not out[:, 8:].any() and not out[:, 0].any()
    assert copy2d[1].key(wrap(x), wrap(out)) == copy2d[1].key(x.cpu().numpy(), out.cpu().numpy())


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.bool_, np.int64])
def test_numba_alone_moves_any_dtype(dtype):
    stream = pytest.importorskip("numba.cuda").stream()
    x = np.arange(20).reshape(4, 5).astype(dtype).T
    out = tilekit.to_device(np.zeros_like(x), stream)
    copy2d[(2, 1), stream](tilekit.to_device(x), out)
    assert tilekit.to_host(out).tobytes() == x.tobytes()
    assert tilekit.to_host(out).dtype == dtype
    assert tilekit.to_host(tilekit.to_device(x[:0])).shape == (0, 4)


def test_the_same_bits_as_ct_launch(add):
    a, b, ours, theirs = torch.randn(4, 1000, device="cuda")
    add[63](a, b, ours)
    ct.launch(torch.cuda.current_stream(), (63,), ct.kernel(add_body), (a, b, theirs, 16))
    assert torch.equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:Argument `factor` is 1e")
def test_repeated_launches_notice_every_change():
    @tile_kernel
    def axpy(x, y, factor, shift, TILE: ct.Constant[int]):
        ct.store(y, (0,), ct.load(x, (0,), (TILE,)) * factor + shift)

    memory = torch.arange(256.0, device="cuda")
    x, y = memory[:32], memory[128:160]
    calls = [
        (x, y, 2.0, 16, 32),
        (x, y, 3.0, 32, 32),
        (x, y, 3.0, 5, 32),
        (x, y, 3, 5, 32),
        (x, y, 2.0, 16, 16),
        (memory[1:33], y, 2.0, 16, 32),
        (memory[:64:2], y, 2.0, 16, 32),
        (x, x, 2.0, 16, 32),
        (x, y[:20], 2.0, 16, 32),
        (x, y, 1e39, 16, 32),
    ]
    for source, target, factor, shift, tile in calls * 3:
        memory.copy_(torch.arange(256.0) + 1)
        expected = target.clone()
        expected[:tile] = (source.double() * factor + shift)[: min(tile, len(target))]
        axpy[1](source, target, factor, shift, tile)
        assert torch.equal(target, expected)
    assert len(axpy.specializations) == 8
    with pytest.raises(TilekitError, match="`shift`"):
        axpy[1](x, y, 2.0, 2**31, 32)
    with pytest.raises(TilekitError, match="`x` is on the host and `y` is on cuda:0"):
        axpy[1](x.cpu(), y, 2.0, 16, 32)


def test_the_variable_overrides_a_warm_kernel(add, monkeypatch):
    monkeypatch.setenv("TILEKIT_BACKEND", "reference")
    with tilekit.debug.trace() as trace:
        add[2](*tensors())
    assert trace.steps


@pytest.mark.parametrize("how", ["current", "named", "raw", "bound", "context"])
def test_launches_go_on_the_callers_stream_without_waiting(add, how):
    (a, b, out), stream = tensors(), torch.cuda.Stream()
    bound, context = add[2].bind(a, b, out), CutileContext(0, stream)
    delayed(stream, lambda: a.fill_(1))
    if how in ("current", "bound"):
        with torch.cuda.stream(stream):
            bound() if how == "bound" else add[2](a, b, out)
    else:
        add[(2,), {"named": stream, "raw": stream.cuda_stream, "context": context}[how]](a, b, out)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(out, b + 1)


def test_cupys_current_stream(add):
    cupy = pytest.importorskip("cupy")
    (a, b, out), stream = tensors(), torch.cuda.Stream()
    arrays = [cupy.asarray(tensor) for tensor in (a, b, out)]
    delayed(stream, lambda: a.fill_(1))
    with cupy.cuda.Stream.from_external(CutileContext(0, stream)):
        add[2](*arrays)
    torch.cuda.synchronize()
    assert torch.equal(out, b + 1)
    add[2, cupy.cuda.Stream.null](arrays[1], arrays[1], arrays[2])
    assert torch.equal(out, b * 2)


@pytest.mark.parametrize("declared", [True, False])
def test_the_interfaces_stream_is_honoured(add, declared):
    (a, b, out), producer, stream = tensors(), torch.cuda.Stream(), torch.cuda.Stream()
    delayed(producer, lambda: a.fill_(1))
    add[2, stream](OnlyInterface(a, producer.cuda_stream if declared else None), b, out)
    torch.cuda.synchronize()
    assert torch.equal(out, b + 1) == declared


def test_a_read_only_device_array(add):
    a, b, out = tensors()
    add[2](OnlyInterface(a, read_only=True), b, out)
    with pytest.raises(TilekitError, match="`out` is read-only"):
        add[2](a, b, OnlyInterface(out, read_only=True))


def test_threads_without_a_context(add):
    def work(value):
        a, b, out = arrays[value]
        for _ in range(200):
            add[2](out, b, out)
        return a

    arrays = [tensors() for _ in range(4)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert all(torch.equal(out, 200 * b) for _, b, out in arrays)


def launch_maybe_guarded(add, context, guarded, a, b, out):
    if not guarded:
        return add[2, context](a, b, out)
    with context.read(a, b), context.write(out):
        return add[2, context](a, b, out)


@pytest.mark.parametrize("guarded", [True, False])
def test_a_guard_waits_for_earlier_work(add, guarded):
    (a, b, out), own = tensors(), torch.cuda.Stream()
    context = CutileContext(torch.device("cuda:0"), torch.cuda.Stream())
    delayed(own, lambda: a.fill_(1))
    with torch.cuda.stream(own):
        launch_maybe_guarded(add, context, guarded, a, b, out)
    torch.cuda.synchronize()
    assert torch.equal(out, b + 1) == guarded


@pytest.mark.parametrize("guarded", [True, False])
def test_later_work_waits_for_a_guard(add, guarded):
    (a, b, out), own, stream = tensors(), torch.cuda.Stream(), torch.cuda.Stream()
    context, seen = CutileContext(0, stream), torch.zeros_like(out)
    delayed(stream, lambda: None)
    with torch.cuda.stream(own):
        launch_maybe_guarded(add, context, guarded, a, b, out)
        seen.copy_(out)
    torch.cuda.synchronize()
    assert torch.equal(seen, a + b) == guarded


@pytest.mark.parametrize("guarded", [True, False])
def test_a_guard_keeps_memory_from_a_caching_allocator(add, guarded):
    (_, b, out), own, stream = tensors(), torch.cuda.Stream(), torch.cuda.Stream()
    context = CutileContext(0, stream)
    with torch.cuda.stream(own):
        a = torch.ones(32, device="cuda")
    address, reference = a.data_ptr(), weakref.ref(a)
    delayed(stream, lambda: None)
    launch_maybe_guarded(add, context, guarded, a, b, out)
    del a
    with torch.cuda.stream(own):
        reused = torch.empty(32, device="cuda").fill_(-5)
    assert (reused.data_ptr() != address) == (reference() is not None) == guarded
    context.synchronize()
    assert torch.equal(out, b + 1) == guarded
    assert reference() is None


def test_a_context_only_borrows(add):
    stream, (a, b, out) = torch.cuda.Stream(), tensors()
    numba = pytest.importorskip("numba.cuda")
    for other in (stream.cuda_stream, numba.stream(), pytest.importorskip("cupy").cuda.Stream()):
        context = CutileContext("cuda:0", other)
        with context.write(out.zero_()):
            add[2, context](a, b, out)
        del context
        gc.collect()
        assert torch.equal(out, a + b)
    add[2, stream](a, a, out)
    stream.synchronize()
    with pytest.raises(TilekitError, match="`device` is 99"):
        CutileContext(99, stream)
    with (
        pytest.raises(TilekitError, match="not on this context's device"),
        CutileContext(0).read(a.cpu()),
    ):
        pass


def test_a_context_checks_the_compilers_architectures(tmp_path, monkeypatch):
    compiler = tmp_path / "tileiras"
    compiler.write_text("#!/bin/sh\necho '=sm_75 =sm_999 release 13.5, V13.5.1'\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(compiler))
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    for attempt in (lambda: CutileContext(0, 0), lambda: new_add()[2](*tensors())):
        with pytest.raises(TilekitError, match=f"{architecture}. It supports sm_75, sm_999.*pip"):
            attempt()
    assert "sm_75, sm_999" in tilekit.gpu_status().reason


def test_warm_launches_are_captured(add):
    a, b, out = tensors()
    total, spec = torch.zeros_like(a), tilekit.ArraySpec(32, torch.float32)
    sum_list[2].warmup([spec], spec)
    graph, bound = torch.cuda.CUDAGraph(), add[2].bind(out, b, out)
    with torch.cuda.graph(graph):
        add[2](a, b, out)
        bound()
        sum_list[2]([a, b, out], total)
    for value in (1, 2):
        a.fill_(value)
        graph.replay()
        assert torch.equal(total, 2 * a + 3 * b)


def test_a_cold_launch_under_capture_is_refused():
    a, b, out = tensors()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        out.zero_()
        with pytest.raises(RecompileError, match="captured into a CUDA graph. Call warmup"):
            new_add()[2](a, b, out)


def test_warmup_launches_and_allocates_nothing():
    add, (a, b, out) = new_add(), tensors()
    gc.collect()  # earlier tests' tensors
    allocated = torch.cuda.memory_allocated()
    add[2].warmup(a, b, out)
    assert torch.cuda.memory_allocated() == allocated and not out.any()
    with tilekit.frozen():
        add[2](a, b, out)
        with pytest.raises(RecompileError, match="`a`: length of axis 0"):
            add[2](a[:31], b, out)
    assert torch.equal(out, a + b)


def test_the_sanitizer_says_that_it_misses_gpu_launches(add):
    with tilekit.sanitize(), pytest.warns(RuntimeWarning, match="backend"):
        add[2](*tensors())


def test_a_launch_for_another_target_is_refused(add):
    other = "sm_80" if torch.cuda.get_device_capability() != (8, 0) else "sm_90"
    with tilekit.backend("cuda", target=other), pytest.raises(TilekitError, match="`target`"):
        add[2](*tensors())
