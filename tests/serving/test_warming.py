"""`warming`, and bundles that hold every configuration."""

import contextvars
import json
import threading

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilekit
from small_kernels import new_add, vectors
from tilekit import ArraySpec, Config, TilekitError, moe, tile_kernel, warming
from tilekit.tuning import choices
from tilekit.tuning.functions import tuner_of
from tunable import bump_body, grid, new_bump, new_total


@pytest.fixture(autouse=True)
def on_the_cpu():
    with tilekit.backend("reference"):
        yield


def constants(kernel, name):
    return sorted({key.constants[name] for key in kernel.specializations})


def test_launches_run_nothing_and_are_compiled_at_the_end():
    add, (a, b, out) = new_add(), vectors()
    with warming(workers=2) as report:
        add[2](a, b, out), add[2](a, b, out)
        bound = add[1].bind(a, b, out, 32)
        assert add[4].warmup(a, b, out, 8) == add[4].key(a, b, out, 8)
        assert not add.specializations
    assert not out.any() and "3 warm, 0 failed" in str(report)
    with tilekit.frozen():
        bound()
    assert (out == a + b).all() and constants(add, "TILE") == [8, 16, 32]


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_get_the_keys_of_real_ones(kind):
    def launch_all(kernel, device):
        x, y = torch.empty(4, 64, device=device), torch.empty(64, device=device)
        for args in ((x[0], x[1], y), (y, y, y), (x[0, 1:33], x[:, 0], y), (y[:40], y[32:], x[2])):
            kernel[1](*args)
        for length in range(1, 40):
            kernel[1](x[0, :length], x[1, :length], y[:length])

    real, warmed = new_add(), new_add()
    launch_all(real, "cpu")
    with warming(), FakeTensorMode() if kind == "fake" else torch.no_grad():
        launch_all(warmed, "meta" if kind == "meta" else "cpu")
    assert set(warmed.specializations) == set(real.specializations)
    with pytest.raises(TilekitError, match="on meta"):
        warmed[1](*[torch.empty(16, device="meta")] * 3)


def test_failures_are_raised_after_the_rest_is_compiled():
    add, spec = new_add(), ArraySpec(32, "float32")
    with pytest.raises(TilekitError, match="power of two"), warming() as report:
        for tile in (8, 3, 16):
            add[1](spec, spec, spec, tile)
    assert len(report.failures) == 1 and constants(add, "TILE") == [8, 16]
    with pytest.raises(KeyError), warming():
        add[1](spec, spec, spec, 32)
        raise KeyError
    assert constants(add, "TILE") == [8, 16]


def test_other_threads_go_on_and_a_task_that_outlives_the_block_is_stopped():
    add, (a, b, out) = new_add(), vectors()
    with warming():
        (thread := threading.Thread(target=add[2], args=(a, b, out))).start()
        thread.join()
        context = contextvars.copy_context()
    assert (out == a + b).all()
    with pytest.raises(TilekitError, match="which has ended"):
        context.run(add[2], a, b, out)


def test_every_sound_configuration_is_warmed_unless_one_is_chosen():
    bump = new_bump(16, 3, 64, 1 << 16, 128, filter=lambda args: args["TILE"] != 128)
    assert bump[grid].warmup(ArraySpec(100, "float32"), 1).constants["TILE"] == 16
    assert constants(bump, "TILE") == [16, 64]
    total, x = new_total(*Config.product(SPLITS=[1, 3, 8], TILE=[32, 1 << 16])), torch.ones(100)
    with warming():
        assert total(x.to("meta")).shape == (1,)
    assert (constants(total.kernels[0], "TILE"), constants(total.kernels[1], "SPLITS")) == (
        [32],
        [1, 8],
    )
    call = tuner_of(total := new_total()).call((x,))
    choice = choices.Choice("H200", "sm_90", "SPLITS=8, TILE=256")
    choices.remember(call.tuning_key(call.suitable()), choice)
    assert not tilekit.warmup_many([(total, (x,))]).failures
    assert constants(total.kernels[1], "SPLITS") == [8]
    with tilekit.frozen():
        assert total(x).item() == 100


def test_a_tuned_function_leaves_real_arguments_alone():
    @tilekit.autotune(Config.product(TILE=[16, 32]))
    def function(x, y, *, TILE):
        x += 1
        y += 1
        bump[1](x, 1.0, TILE)

    bump, x, y = tile_kernel(bump_body), torch.zeros(32), np.zeros(3)
    assert len(function.warmup(x, y).results) == 2 and not x.any() and not y.any()


def test_a_model_with_no_weights_is_warmed_for_training(tmp_path):
    bump = tile_kernel(bump_body)

    def shifted(step, **options):
        @tilekit.custom_op(f"tests::warming_{step}", **options)
        def op(x: torch.Tensor) -> torch.Tensor:
            bump[1]((out := x.float()).flatten(), 0.0, step)
            return out.to(x.dtype)

        return op

    back = shifted(8)
    first = shifted(16, backward=lambda gradient, x: back(gradient))
    second = shifted(32, fake=torch.empty_like, backward=lambda gradient, x: gradient)

    def step(tokens, device):
        shapes = (tokens, 16), (4, 16), (4, 32, 16), (4, 16, 16)
        x, router, *stacks = (
            torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
            for shape in shapes
        )
        ids, weights = moe.topk_gating(first(x) @ router.T, 2)
        out = moe.expert_layer(second(x), *stacks, moe.MoeRouting(ids, 4), weights)
        out.backward(torch.ones_like(out))
        return x.grad

    with warming():
        for tokens in range(17, 21):
            assert step(tokens, "meta").shape == (tokens, 16)
    assert constants(bump, "TILE") == [8, 16, 32]
    with tilekit.frozen():
        assert step(19, "cpu").isfinite().all()
    tilekit.save_manifest(tmp_path / "m.json")
    entries = json.loads((tmp_path / "m.json").read_text())["entries"]
    assert any(
        e.get("operation") == "moe.layer_backward" and [17, 20] in e["tokens"] for e in entries
    )


def test_moe_results_are_zeros_and_specs_give_specs():
    with warming():
        ids, _ = moe.topk_gating(torch.randn(3, 4), 2)
        assert moe.topk_gating(ArraySpec((3, 4), "float32"), 2)[0] == ArraySpec((3, 2), "int32")
    assert not ids.any()


def test_a_compiled_model_is_warmed():
    add = new_add()

    @tilekit.custom_op("tests::warming_compiled")
    def doubled(x: torch.Tensor) -> torch.Tensor:
        add[len(x) // 16 + 1](x, x, out := torch.empty_like(x))
        return out

    torch.compiler.reset()
    model = torch.compile(lambda x: doubled(x * 2), backend="aot_eager", dynamic=True)
    with warming():
        model(torch.ones(20))
    with tilekit.frozen():
        assert (model(torch.ones(21)) == 4).all()


SHIPPED = """
    import sys, cuda.tile as ct, numpy as np, tilekit
    from tilekit import ArraySpec, Config

    @tilekit.tile_kernel
    def fill(x, TILE: ct.Constant[int]):
        ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (TILE,)) + 1)

    bump = tilekit.autotune(Config.product(TILE=[1, 3, 1024, 2]))(fill)

    @tilekit.autotune(Config.product(TILE=[4, 512, 1 << 16]))
    def twice(x, *, TILE):
        for _ in range(2):
            fill[ct.cdiv(len(x), TILE)](x, TILE)

    def work(x):
        bump[lambda args: ct.cdiv(len(x), args["TILE"])](x)
        twice(x)

    if sys.argv[1] == "bundle":
        with tilekit.warming():
            work(ArraySpec(2**20 + 1, "float32"))
        tilekit.save_manifest("m.json")
        tilekit.export_bundle("m.json", "m.bundle", sys.argv[2])
    print(sorted(key.constants["TILE"] for key in tilekit.load_bundle("m.bundle")))
    if sys.argv[1] == "serve":
        with tilekit.backend("cuda"):
            work(x := np.zeros(2**20, np.float32))  # whose key is not in the bundle
            print(x.min(), x.max(), bump[1].config(x), twice.config(x), tilekit.counters().compiles)
"""


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_bundle_made_without_a_gpu_tunes_where_it_lands(python, on_gpu):
    target = tilekit.gpu_status().architecture or "sm_90"
    made = python("script.py", "bundle", target, script=SHIPPED, CUDA_VISIBLE_DEVICES="").stdout
    assert made == "[1, 2, 4, 512, 1024]\n"
    if on_gpu:
        served = python("script.py", "serve", CUTILE_TILEIRAS_PATH="/missing").stdout
        assert served == made + "3.0 3.0 Config(TILE=1024) Config(TILE=512) 0\n"


def test_a_configuration_that_the_compiler_refuses_is_left_out_of_a_bundle(tmp_path, monkeypatch):
    real = tilekit.compiler.tileiras.locate()[0]
    (picky := tmp_path / "tileiras").write_text(
        f'#!/bin/sh\ncase "$*" in *-O1*) exit 1;; esac\nexec {real} "$@"\n'
    )
    picky.chmod(0o755)
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(picky))
    bump = new_bump(16, Config(TILE=32, opt_level=1), 64)
    bump[grid].warmup(ArraySpec(77, "int64"), 1)
    assert tilekit.save_manifest(tmp_path / "m.json", [bump]) == 3
    report = tilekit.export_bundle(tmp_path / "m.json", tmp_path / "m.bundle", "sm_90")
    assert str(report).count("passed over") == 1
    assert {key.constants["TILE"] for key in tilekit.load_bundle(tmp_path / "m.bundle")} == {16, 64}


def test_with_no_compiler_a_launch_takes_any_code_that_suits_it(stand_in, monkeypatch):
    add = new_add()
    with tilekit.backend("cuda"):
        key = add[1].warmup(*torch.ones(3, 20))
        monkeypatch.setenv("CUTILE_TILEIRAS_PATH", "/missing")
        add[1](*torch.ones(3, 32))
    assert [launch.key for launch in stand_in.take()] == [key] == add.specializations
