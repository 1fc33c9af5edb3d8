"""Launches while this thread, or another, captures a graph."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import tilekit
from small_kernels import OnlyDLPack, new_add, sum_list
from tilekit import driver, tile_kernel
from tilekit.moe import MoeInputMode, MoeRouting, expert_layer, routed_grouped_matmul

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("named", [False, True])
def test_dlpack_arrays_are_captured(named):
    add, (a, b, out) = new_add(), torch.ones(3, 32, device="cuda")
    add[2](OnlyDLPack(a), b, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add[2, torch.cuda.current_stream() if named else None](OnlyDLPack(a), b, out)
    a.fill_(4)
    graph.replay()
    assert (out == 5).all()


@pytest.mark.parametrize("blocking", [False, True])
def test_lists_and_dlpack_while_another_thread_captures(blocking):
    cupy = pytest.importorskip("cupy")
    (a, b, out), side, counter = (
        torch.ones(3, 16, device="cuda"),
        torch.cuda.Stream(),
        cupy.zeros(4),
    )

    def launch():
        with torch.cuda.stream(side):
            sum_list[1, side]([OnlyDLPack(a), b], out)

    launch(), counter.__iadd__(0), side.synchronize(), out.zero_(), torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=not blocking) as stream, ThreadPoolExecutor(1) as pool:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        counter += 1
        try:
            pool.submit(launch).result()
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
    torch.cuda.synchronize()
    assert (out == 2).all() and counter[0] == 1


def test_a_cupy_graph_keeps_the_moe_memory_for_as_long_as_it_lives():
    cupy = pytest.importorskip("cupy")

    def ones(*shape):
        return cupy.asarray(np.ones(shape, bfloat16).view(np.uint16)).view(bfloat16)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weights, out = ones(8, 64), (ones(4, 64, 64), ones(4, 64, 32)), ones(8, 64)
        scales, ids = cupy.ones((8, 2), "float32"), cupy.zeros((8, 2), "int32")
        routing = MoeRouting(ids, 4)
        expected = tilekit.to_host(expert_layer(x, *weights, routing, scales))
        stream.begin_capture()
        expert_layer(x, *weights, routing, scales, out=out)
        graph, table = stream.end_capture(), weakref.ref(routing._tables[0])
        del routing
        driver.release_finished()
        bystanders = [cupy.zeros(512, "uint8") for _ in range(128)]
        graph.launch(stream)
        assert (tilekit.to_host(out) == expected).all() and table() is not None
        assert not any(array.get().any() for array in bystanders)
    del graph
    deadline = time.monotonic() + 10  # the driver reports a destroyed graph from its own thread
    while table() is not None and time.monotonic() < deadline:
        gc.collect(), driver.release_finished()
    assert table() is None


def test_a_dropped_routing_outlives_its_use_on_another_stream():
    x, weights = (torch.ones(s, device="cuda").bfloat16() for s in ((8, 64), (4, 64, 64)))
    routing, side = MoeRouting(torch.zeros(8, 2, device="cuda").int(), 4), torch.cuda.Stream()
    out = routed_grouped_matmul(x, weights, routing, MoeInputMode.TOKEN_ROWS).zero_()
    torch.full((128,), -1, dtype=torch.int32, device="cuda"), torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(300_000_000)
    routed_grouped_matmul(x, weights, routing, MoeInputMode.TOKEN_ROWS, out=out, stream=side)
    del routing
    reused = [torch.full((128,), -1, dtype=torch.int32, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    assert (out == 64).all() and len(reused) == 16


def test_an_early_launch_is_a_programmatic_edge_of_the_graph():
    @tile_kernel
    def step(x):
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()
        ct.store(x, (0,), ct.load(x, (0,), (16,)) + 1)

    cuda, x = pytest.importorskip("cuda.bindings.driver"), torch.zeros(16, device="cuda")
    early = step[1].with_options(programmatic_dependent_launch=True)
    step[1](x), early(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        step[1](x), early(x), step[1](x), early.bind(x)()
    edges = getattr(cuda, "cuGraphGetEdges_v2", cuda.cuGraphGetEdges)(graph.raw_cuda_graph(), 3)[3]
    assert sorted(edge.type for edge in edges) == [0, 1, 1]
    graph.replay()
    assert (x == 6).all()


def test_cpu_work_does_not_initialise_cuda(python):
    script = """
        import ctypes, numpy as np, cuda.tile as ct, tilekit
        from ml_dtypes import bfloat16
        from tilekit.moe import warmup_token_counts
        @tilekit.tile_kernel
        def mark(out):
            ct.store(out, (0,), 1.0)
        tilekit.warmup_many([(mark[1], [np.zeros(1)])]).check()
        warmup_token_counts(1, 1, np.ones((1, 8, 8), bfloat16))
        tilekit.save_manifest("m.json")
        tilekit.export_bundle("m.json", "m.bundle", "sm_90")
        with tilekit.backend("reference"):
            tilekit.warmup_manifest("m.json").check()
        print(ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())))
    """
    assert python(script=script).stdout == "3\n"  # CUDA_ERROR_NOT_INITIALIZED
