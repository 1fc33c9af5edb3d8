"""What autotune does with no GPU."""

import json
import pickle

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from small_kernels import new_add, vectors
from tilekit import ArraySpec, Config, SanitizerError, TilekitError, autotune, tile_kernel
from tilekit.testing import assert_configs_agree, assert_order_independent
from tilekit.tuning import choices
from tilekit.tuning.kernel_calls import KernelCall
from tilekit.tuning.kernels import tuner_of
from tunable import bump_body, grid, new_bump


def test_any_kernel_takes_a_callable_grid(tilekit_backend):
    def blocks(args):
        seen.append(list(args))
        return (ct.cdiv(len(args["a"]), args["TILE"]),)

    add, (a, b, out), seen = new_add(), vectors(40), []
    add[blocks](a, b, out=out)
    assert (out == a + b).all() and seen == [["a", "b", "out", "TILE"]]
    add[blocks, None].bind(a, a, out, 8)()
    assert (out == b).all() and add[blocks].key(a, b, out) == add[3].key(a, b, out)
    assert not tilekit.warmup_many([(add[blocks], (a, b, out))]).failures
    assert_order_independent(add, blocks, a, b, out)
    with pytest.raises(TilekitError, match="`grid` is 'many'"):
        add[lambda args: "many"](a, b, out)


def test_a_product_of_choices():
    configs = Config.product(A=[1, 2], B=(3, 4))
    assert configs == [Config(A=1, B=3), Config(A=1, B=4), Config(A=2, B=3), Config(A=2, B=4)]
    assert (configs[0].A, configs[1]["B"], len(set(configs))) == (1, 4, 4)


def test_the_cpu_runs_the_first_valid_configuration_once():
    bump = new_bump(3, 64, Config(TILE=8, occupancy=2), 4, filter=lambda args: args["TILE"] < 64)
    bump[grid](x := np.zeros(20), step=2)
    assert (x == 2).all() and bump[grid].config(x, 2) == Config(TILE=8, occupancy=2)
    (key,) = bump.specializations
    assert (key.constants, key.options) == ({"TILE": 8, "WRONG": 0}, {"occupancy": 2})
    bump.with_config(Config(TILE=32, WRONG=1))[grid](x, 0)
    assert (x == 3).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotune([]), "`configs`"),
        (lambda: autotune([Config(TILE=4)])(bump_body), "Put @tile_kernel below"),
        (lambda: new_bump(Config(SIZE=4)), "SIZE"),
        (lambda: new_bump(4, Config(WRONG=0)), r"leaves out \['TILE'\]"),
        (lambda: new_bump(key=["y"]), "`key`"),
        (lambda: new_bump(ignore=["y"]), "`ignore`"),
        (lambda: new_bump(atol=-1), "`atol`"),
        (lambda: Config.product(TILE=4), "list of choices"),
        (lambda: new_bump()[grid](np.zeros(4), 1, TILE=4), "`TILE` is set by autotune"),
        (lambda: new_bump()[grid](np.zeros(4)), "missing.*step"),
        (lambda: new_bump(3, 5)[grid](np.zeros(4), 1), "(?s)No configuration.*power of two"),
        (lambda: new_bump(filter=lambda args: False)[grid](np.zeros(4), 1), "rejects every"),
        (lambda: new_bump()[grid].tune(np.zeros(4), 1), "needs the GPU"),
        (lambda: tilekit.benchmark(new_bump()[grid], np.zeros(4), 1), "reference backend"),
        (lambda: tilekit.benchmark(new_bump(), np.zeros(4), 1), r"kernel\[grid\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TilekitError, match=message):
        mistake()


def tuning_key(kernel, x, step=1):
    space = tuner_of(kernel).space
    call = KernelCall(space, space.binder((x, step), {}), 1, None)
    return call.tuning_key(call.suitable())


def test_sizes_share_a_tuning_key_between_powers_of_two():
    def count(kernel, *calls):
        return len({tuning_key(kernel, ArraySpec(n, dtype), step) for n, dtype, step in calls})

    sizes = [(n, "float32", 1) for n in range(1, 4097)]
    assert count(new_bump(), *sizes[::7]) <= 13
    assert count(new_bump(), (8, "float32", 1.0), (8, "float32", 9.0), (8, "int8", 1.0)) == 2
    assert count(new_bump(key=["step"]), *sizes[::99], (8, "float32", 100)) == 2
    assert count(new_bump(key=lambda args: len(args["x"])), *sizes[100:105]) == 5
    divides = new_bump(1, 16, filter=lambda args: len(args["x"]) % args["TILE"] == 0)
    assert count(divides, *sizes[64:128]) == 2


@pytest.fixture
def stored(tmp_path):
    """Writes a choice for the length 100, as a GPU's run would have."""

    def store(kernel, tile, gpu="NVIDIA H200", architecture="sm_90", name="choices.json"):
        name_, key, space = tuning_key(kernel, np.zeros(100))
        entry = {"choice": name_, "key": key, "space": space, "config": f"TILE={tile}"}
        entry |= {"gpu": gpu, "architecture": architecture}
        document = {"format": "tilekit choices", "version": 1, "entries": [entry]}
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    return store


def test_the_cpu_runs_the_choice_stored_for_its_target(stored):
    bump, x = new_bump(), np.zeros(100)
    assert tilekit.load_choices(stored(bump, 64)) == 1
    tilekit.load_choices(stored(bump, 1024, "NVIDIA B200", "sm_100"))
    for target, tile in ((None, 64), ("sm_100", 1024), ("sm_80", 16)):
        with tilekit.backend("reference", target):
            assert tile == bump[grid].config(x, 1).TILE
    assert bump[grid].config(x[:70], 1).TILE == 64 and bump[grid].config(x[:60], 1).TILE == 16
    assert new_bump(16, 64)[grid].config(x, 1).TILE == 16


def test_saving_keeps_the_choices_of_other_gpus(stored):
    bump = new_bump()
    theirs = stored(bump, 1024, "NVIDIA B200", "sm_100", "theirs.json")
    tilekit.load_choices(stored(bump, 64))
    assert tilekit.save_choices(theirs) == tilekit.load_choices(theirs) == 2
    theirs.write_text(theirs.read_text().replace('"TILE=64"', "64"))
    with pytest.raises(TilekitError, match="no intact tilekit choices"):
        tilekit.load_choices(theirs)


@pytest.mark.parametrize("file", ["m.json", "m.bundle"])
def test_manifests_and_bundles_carry_choices_and_only_winners(stored, tmp_path, file):
    bump, x = new_bump(), np.zeros(100)
    tilekit.load_choices(stored(bump, 64))
    assert_configs_agree(bump, grid, x, 1)
    bump[grid](x, 1)
    assert tilekit.save_manifest(tmp_path / "m.json", [bump]) == 2
    tilekit.tuning.choices._known.clear()
    with tilekit.backend("reference"):
        if file == "m.json":
            keys = [result.key for result in tilekit.warmup_manifest(tmp_path / file).results]
        else:
            target = tilekit.gpu_status().architecture or "sm_90"
            tilekit.export_bundle(tmp_path / "m.json", tmp_path / file, target)
            tilekit.tuning.choices._known.clear()
            keys = tilekit.load_bundle(tmp_path / file)
    assert {key.constants["TILE"] for key in keys} == {64} == {bump[grid].config(x, 1).TILE}


def test_frozen_runs_whatever_is_warm():
    bump = new_bump()
    with tilekit.frozen(), pytest.raises(tilekit.RecompileError):
        bump[grid](np.zeros(100), 1)
    bump.with_config(Config(TILE=64))[grid].warmup(np.zeros(100), 1)
    with tilekit.frozen():
        bump[grid](x := np.zeros(5000), 1)
    assert (x == 1).all() and len(bump.specializations) == 1


def test_a_tuned_kernel_pickles_with_its_configurations():
    assert pickle.loads(pickle.dumps(new_bump(32, 8)))[grid].config(np.zeros(4), 1).TILE == 32


def test_every_configuration_is_compared():
    x = np.arange(100.0)
    assert_configs_agree(new_bump(16, 3, 64), grid, x, 1)
    assert (x == np.arange(100)).all()
    wrong = new_bump(16, Config(TILE=32, WRONG=1))
    with pytest.raises(AssertionError, match=r"WRONG=1\) differs.* 100 element\(s\) of `x`"):
        assert_configs_agree(wrong, grid, x, 1)
    assert_configs_agree(wrong, grid, x, 1, atol=1.5)


def test_a_configuration_that_leaves_an_output_unwritten_or_reads_padding():
    @autotune(Config.product(TILE=[4, 8]))
    @tile_kernel
    def copy(x, out, TILE: ct.Constant[int]):
        ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (TILE,)))

    x = np.ones(12, np.float32)
    with pytest.raises(AssertionError, match=r"4 element\(s\) of `out`"):
        assert_configs_agree(copy, lambda args: 12 // args["TILE"], x, x.copy())
    with pytest.raises(SanitizerError) as error:
        assert_configs_agree(copy, lambda args: ct.cdiv(12, args["TILE"]), x, np.ones(16, "f4"))
    assert "TILE=8" in error.value.__notes__[0]


def test_rounding_is_no_disagreement():
    import attention

    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 32)).astype(np.float16)
    kernel = autotune(Config.product(BM=[16, 128], BN=[16, 64]))(attention.attention_kernel)
    assert_configs_agree(kernel, attention.grid, q, k, v, np.zeros_like(q), 0.5, 32)


def test_a_generator_names_the_key():
    assert tuning_key(new_bump(key=iter(["x"])), np.zeros(9)) == tuning_key(
        new_bump(key="x"), np.zeros(9)
    )


def test_a_choice_that_another_call_cannot_use_is_passed_over(tilekit_backend):
    @autotune(Config.product(TILE=[8, 16, 64]), key=["x"])
    @tile_kernel
    def fill(x, N: ct.Constant[int], TILE: ct.Constant[int]):
        ct.static_assert(N % TILE == 0)
        ct.store(x, (ct.bid(0),), ct.ones((TILE,), x.dtype))

    gpu = tilekit.gpu_status()
    choice = choices.Choice(gpu.name or "H200", gpu.architecture or "sm_90", "TILE=64")
    choices.remember(tuning_key(fill, np.zeros(128), 128), choice)
    for n in (128, 80, 128, 72):
        x = np.zeros(n)
        assert fill[grid].config(x, n).TILE in {128: [64], 80: [8, 16], 72: [8]}[n]
        fill[grid](x, n)
        assert (x == 1).all()
    with pytest.raises(TilekitError, match="No configuration of fill works"):
        fill[grid](np.zeros(100), 100)


def test_the_plain_kernel_of_one_configuration_has_its_options():
    bump = new_bump(16, Config(TILE=8, occupancy=2))
    assert type(bump.cutile) is ct.kernel and bump.cutile is bump.cutile
    for kernel, options in ((bump, {}), (bump.with_config(bump.configs[1]), {"occupancy": 2})):
        assert tile_kernel(kernel.cutile)[1].key(np.zeros(4), 1, 8).options == options
