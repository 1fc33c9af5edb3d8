"""Tuning and timing on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest
import torch

import matmul
import tilekit
from small_kernels import new_add, sum_list
from tilekit import Config, autotune, tile_kernel
from tunable import grid, new_bump

pytestmark = pytest.mark.gpu
LONG = 1 << 22


def zeros(length=LONG):
    return torch.zeros(length, device="cuda")


def test_an_in_place_kernel_ends_as_after_one_launch_of_the_fastest():
    bump, x = new_bump(1, 3, 1024, 4), zeros()
    bump[grid](x, 1)
    assert (x == 1).all() and [key.constants["TILE"] for key in bump.specializations] == [1024]
    compiles = tilekit.counters().compiles
    for length in (LONG, LONG - 16, LONG, LONG - 16):
        bump[grid](x[:length], step=1)
    assert (x[:16] == 5).all() and (x[-16:] == 3).all() and tilekit.counters().compiles == compiles


def test_the_report_says_what_became_of_each():
    bump, x = new_bump(Config(TILE=2048, WRONG=1), 3, 4, 8, 16), zeros()
    with pytest.warns(RuntimeWarning, match=r"WRONG=1\) differs from .* `x`"):
        report = bump[grid].tune(x, 1)
    outcomes = {trial.config.TILE: trial.outcome for trial in report.trials}
    assert outcomes == {2048: "disagrees", 3: "failed", 4: "timed", 8: "timed", 16: "timed"}
    assert report.best == report.trials[0].config == bump[grid].config(x, 1) and not x.any()
    assert "disagrees" in str(report)


def test_an_output_left_unwritten_is_noticed_though_it_held_the_answer():
    kernel = autotune(Config.product(TILE=[1024, 16, 32]))(new_add())
    a = torch.ones(4096 + 32, device="cuda")
    with pytest.warns(RuntimeWarning, match="TILE=1024"):
        kernel[lambda args: len(a) // args["TILE"]](a, a, out := a * 2)
    assert (out == 2).all()


def test_a_spill_is_dropped_unless_nothing_else_is_left():
    def outcomes(*tiles):
        configs = [Config(BM=128, BN=256, BK=64), *(Config(BM=t, BN=t, BK=32) for t in tiles)]
        report = autotune(configs)(matmul.matmul_kernel)[matmul.grid].tune(
            a, b, torch.empty_like(a)
        )
        return [trial.outcome for trial in report.trials]

    a, b = torch.randn(2, 512, 512, device="cuda").bfloat16()
    assert outcomes(64, 128) == ["timed", "timed", "dropped"] and outcomes() == ["timed"]
    for tiles, expected in (([1 << 16, 64], ["timed", "dropped"]), ([1 << 16], ["timed"])):
        assert [
            trial.outcome for trial in new_bump(*tiles)[grid].tune(zeros(), 1).trials
        ] == expected


def test_a_compile_that_hangs_is_skipped(tmp_path, monkeypatch):
    real = tilekit.compiler.tileiras.locate()[0]
    (slow := tmp_path / "tileiras").write_text(
        f'#!/bin/sh\ncase "$*" in *-O1*) sleep 60;; esac\nexec {real} "$@"\n'
    )
    slow.chmod(0o755)
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(slow))
    with ct.compiler_timeout(10):
        report = new_bump(Config(TILE=16, opt_level=1), 32)[grid].tune(zeros(100), 1)
    assert report.best.TILE == 32 and "timed out" in report.trials[1].reason


def test_host_arrays_aliases_lists_and_atomics():
    @autotune(Config.product(TILE=[16, 32]))
    @tile_kernel
    def count(x, same, total, TILE: ct.Constant[int]):
        tile = ct.load(x, (ct.bid(0),), (TILE,))
        ct.store(same, (ct.bid(0),), tile + 1)
        ct.atomic_add(total, 0, ct.sum(tile))

    x, total = np.ones(64, np.int64), np.zeros(1, np.int64)
    with tilekit.backend("cuda"):
        count[grid](x, x, total)
        autotune(Config.product(occupancy=[1, 2]))(sum_list)[4]([x, x[:9]], out := x.copy())
    assert (x == 2).all() and total == 64 and out.tolist() == [4] * 9 + [2] * 55


def test_tuning_waits_for_the_callers_stream():
    @autotune(Config.product(occupancy=[1, 2]))
    @tile_kernel
    def follow(index, out):
        ct.scatter(out, ct.load(index, (0,), (1,)), 1.0, check_bounds=False)

    index, stream = torch.full((1,), 2**30, device="cuda").int(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(4_000_000_000)
        index.fill_(3)
        follow[1](index, out := zeros(4))
        assert out.tolist() == [0, 0, 0, 1]


def test_nothing_is_tuned_while_frozen_or_capturing():
    bump, x = new_bump(), zeros(4096)
    bump[grid].warmup(x, 1)
    assert not x.any()
    other, chosen = zeros(LONG), len(tilekit.tuning.choices.rows())
    with tilekit.frozen():
        bump[grid](other, 1), bump[grid](other, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bump[grid](other, 1)
    graph.replay()
    assert (other == 3).all() and len(tilekit.tuning.choices.rows()) == chosen
    bump[grid](other, 1)
    assert (other == 4).all() and len(tilekit.tuning.choices.rows()) == chosen + 1


def test_threads_share_one_search():
    bump, arrays = new_bump(), [zeros(4096) for _ in range(4)]
    compiles = tilekit.counters().compiles
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: bump[grid](x, 1), arrays))
    assert all((x == 1).all() for x in arrays) and len(bump.specializations) == 1
    assert tilekit.counters().compiles <= compiles + 4  # the comparison's kernel may be new


def test_the_filter_holds_on_the_warm_path():
    bump = new_bump(
        Config(TILE=1024), Config(TILE=1), filter=lambda a: a["TILE"] == 1 or a["step"] % 2
    )
    x, seen = zeros(1 << 18), []
    for step in (5, 5, 6, 5, 6):
        bump[lambda args: seen.append(args["TILE"]) or grid(args)](x, step)
        assert seen[-1] == (1024 if step % 2 else 1)
    assert (x == 27).all()


SERVER = """
    import sys, cuda.tile as ct, numpy as np, tilekit
    @tilekit.autotune(tilekit.Config.product(TILE=[1, 1024]))
    @tilekit.tile_kernel
    def bump(x, TILE: ct.Constant[int]):
        ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (TILE,)) + 1)
    exec(sys.argv[1])
    with tilekit.backend("cuda"):
        bump[lambda args: 2**20 // args["TILE"]](x := np.zeros(2**20, np.float32))
    print(tilekit.counters().compiles, bump.specializations[0].constants["TILE"], x.min())
    exec(sys.argv[2])
"""


def test_choices_persist_in_the_cache_a_file_and_a_bundle(python):
    cache = "tilekit.jit_cache.enable('cache')"
    save = (
        "tilekit.save_choices('c.json'); tilekit.save_manifest('m.json');"
        "tilekit.export_bundle('m.json', 'm.bundle', tilekit.gpu_status().architecture)"
    )
    python("script.py", cache, save, script=SERVER)
    assert python("script.py", cache, "").stdout == "0 1024 1.0\n"
    assert python("script.py", "tilekit.load_choices('c.json')", "").stdout == "1 1024 1.0\n"
    load = "script.py", "tilekit.load_bundle('m.bundle')", ""
    assert python(*load, CUTILE_TILEIRAS_PATH="/missing").stdout == "0 1024 1.0\n"


def test_benchmark_leaves_the_arguments_and_knows_the_roofline():
    x = zeros(1 << 24)
    timing = tilekit.benchmark(new_bump(1024)[grid], x, 1)
    assert not x.any() and len(timing.samples) >= 5 and timing.spread >= 0
    assert timing.cost.bytes_read == timing.cost.bytes_written == x.nbytes
    assert timing.roofline == timing.cost.lower_bound() / timing.seconds > 0
    assert "of the roofline" in str(timing)


@pytest.mark.parametrize("tile", [(64, 64, 32), (128, 256, 64)])
def test_inspect_agrees_with_the_driver(tile):
    cuda = pytest.importorskip("cuda.bindings.driver")
    args = (*torch.ones(3, 256, 256, device="cuda").bfloat16(), *tile)
    report = matmul.matmul_kernel[matmul.grid].inspect(*args)
    _, module = cuda.cuModuleLoadData(report.cubin)
    _, function = cuda.cuModuleGetFunction(module, b"matmul_kernel_tilekit")
    names = cuda.CUfunction_attribute
    for name, value in [("NUM_REGS", report.registers), ("LOCAL_SIZE_BYTES", report.stack_bytes)]:
        assert (
            cuda.cuFuncGetAttribute(getattr(names, f"CU_FUNC_ATTRIBUTE_{name}"), function)[1]
            == value
        )
    blocks = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, report.threads, 0)[1]
    assert blocks == report.blocks_per_multiprocessor
