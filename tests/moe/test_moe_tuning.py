import json

import numpy as np
import pytest
import torch
from moe_problems import Fp8Problem, error

import moe_oracle as oracle
import tilekit
from moe_oracle import normal
from tilekit import TilekitError
from tilekit.cli import main
from tilekit.moe import MoeInputMode, MoeRouting, routed_grouped_matmul
from tilekit.moe.common.configs import Tiles
from tilekit.moe.kernels.gemm import grouped_gemm
from tilekit.moe.tiles import stored
from tilekit.ops.plan import Machine

KEY = "40 x 72, every blocks of 16, gathered, scattered"
SIZES = "--experts", "4", "--top-k", "2", "--hidden", "128", "--inner", "128"
CALL = """
    import numpy as np, tilekit
    from ml_dtypes import bfloat16
    from tilekit.moe import *
    def call():
        x, weights = np.ones((3, 72), bfloat16), np.ones((4, 40, 72), bfloat16)
        routing = MoeRouting(np.zeros((3, 2), np.int32), 4)
        assert (routed_grouped_matmul(x, weights, routing, MoeInputMode.TOKEN_ROWS) == 72).all()
"""


def columns_used(target="sm_90"):
    rng = np.random.default_rng(0)
    x, weights, ids = normal(rng, 3, 72), normal(rng, 4, 40, 72), rng.integers(0, 4, (3, 2))
    arguments = x, weights, MoeRouting(ids, 4), MoeInputMode.TOKEN_ROWS
    with tilekit.backend("reference", target=target):
        result = routed_grouped_matmul(*arguments)
        (key,) = tilekit.moe.warmup_routed_grouped_matmul(*arguments)
    oracle.assert_rounds_to(result, oracle.matmul(x.repeat(2, 0), weights, ids))
    assert key in grouped_gemm.specializations
    return key.constants["tiles.columns"]


def test_a_choice_serves_its_architecture_from_the_cache_or_a_file(tmp_path):
    assert columns_used() == 64
    tilekit.jit_cache.enable(tmp_path / "cache")
    stored.keep(KEY, Tiles(32, 32, 1), "some GPU", "sm_120")
    assert (columns_used("sm_120"), columns_used()) == (32, 64)
    tilekit.save_choices(tmp_path / "choices.json")
    for bring_back in (
        lambda: tilekit.jit_cache.enable(tmp_path / "cache"),
        lambda: tilekit.load_choices(tmp_path / "choices.json"),
    ):
        tilekit.jit_cache.disable(), stored.choices._known.clear()
        stored.choices.generation[0] += 1
        assert columns_used("sm_120") == 64
        bring_back()
        assert columns_used("sm_120") == 32


@pytest.mark.exhaustive
@pytest.mark.parametrize("few", [6, 40])
def test_stored_fp8_tiles_may_shrink(recorder, device, few):
    """Sorted rows have their scales in slot order, of which such a tile reads a part."""
    recorder.interprets = True
    problem = Fp8Problem.random(device, 70, hidden=256, inner=128)
    problem.ids[:] = torch.tensor([0, 1])
    problem.ids[:few, 1] = 2
    keys = "256 x 256, every blocks of 64, gated", "256 x 128, every blocks of 64"
    due = problem.call(problem.ids, problem.arrays)
    tiles = Tiles(64, 128, 2, 4, swap=True, serial=True, shrinks=True, by_quarters=few > 32)
    for key in keys:
        traits = "fp8 weights, scaled along k, fp8 input, few blocks"
        stored.keep(f"{key}, {traits}", tiles, "a GPU", "sm_90")
    recorder.take()
    out = problem.call(problem.ids, problem.arrays)
    shrinks = [launch.key.constants.get("tiles.shrinks") for launch in recorder.take()]
    assert shrinks.count(True) == 2 and error(out, due) < 2**-8


def test_a_gpu_prefers_its_own_choice():
    for gpu, columns in (("a", 16), ("b", 32)):
        stored.keep(KEY, Tiles(columns, 32, 1), gpu, "sm_120")
    tables = (dict(Machine.of("sm_120", None, gpu, stored.known()).tuned) for gpu in "abc")
    assert [json.loads(table[KEY])["columns"] for table in tables] == [16, 32, 32]


@pytest.mark.parametrize(
    "damage",
    [
        {"colours": 32},
        {"group": 0},
        {"columns": 48},
        {"depth": 32.0},
        {"swap": "no"},
        {"unroll": 3},
    ],
)
def test_damaged_tiles_are_named(tmp_path, damage):
    stored.keep(KEY, Tiles(32, 32, 1), "some GPU", "sm_90")
    tilekit.save_choices(path := tmp_path / "choices.json")
    (entry,) = (document := json.loads(path.read_text()))["entries"]
    entry["config"] = json.dumps(json.loads(entry["config"]) | damage)
    path.write_text(json.dumps(document))
    tilekit.load_choices(path)
    with pytest.raises(TilekitError, match=f"damaged.*{next(iter(damage))}.*tune-moe"):
        columns_used()


def test_training_does_not_take_tiles_that_were_timed_for_inference():
    stored.keep("64 x 64, every blocks of 32, gated, gathered", Tiles(32, 32, 1), "a GPU", "sm_90")
    stacks = {"expert_weights": (4, 64, 64), "down_weights": (4, 64, 32)}
    specs = {name: tilekit.ArraySpec(shape, "bfloat16") for name, shape in stacks.items()}
    with tilekit.backend("reference"):
        keys = [
            r.key for r in tilekit.moe.warmup_token_counts(40, 2, **specs, backward=True).results
        ]
    first = [
        key
        for key in keys
        if key.constants.get("config.activation.gated") and key.constants.get("config.rows") == 32
    ]
    assert {("preactivations" in k.dtypes, k.constants["tiles.columns"]) for k in first} == {
        (False, 32),
        (True, 64),
    }


def test_a_bundle_holds_the_tiles_of_its_manifest(python):
    make = f"""
        from tilekit.moe.tiles import stored
        stored.keep({KEY!r}, stored.Tiles(32, 32, 1), "some GPU", "sm_90")
        call(), tilekit.save_manifest("m.json")
    """
    serve = """
        print([key.constants.get("tiles.columns") for key in tilekit.load_bundle("m.bundle")])
        if tilekit.gpu_status().architecture == "sm_90":
            with tilekit.frozen(), tilekit.backend("cuda"):
                call()
    """
    python(script=CALL + make.replace("\n    ", "\n"))
    python("-m", "tilekit", "bundle", "m.json", "-o", "m.bundle", "--target", "sm_90")
    result = python(script=CALL + serve.replace("\n    ", "\n"), CUTILE_TILEIRAS_PATH="/missing")
    assert "32" in result.stdout and "64" not in result.stdout


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["--experts", "1024"], "--experts"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--max-tokens", "4"], "no tiles to tune"),
        (["--ungated", "--interleaved"], "interleaved"),
        (["-o", "missing/choices.json"], "missing"),
    ],
)
def test_the_command_names_a_mistake(extra, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["tune-moe", *SIZES, "--dir", "cache", *extra]) == 2
    assert named in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_command_needs_a_gpu(python):
    result = python("-m", "tilekit", "tune-moe", *SIZES, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2 and "needs the GPU" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("extra", "kind"),
    [([], None), (["--fp8", "block"], "Fp8Weights"), (["--mxfp4"], "Mxfp4Weights")],
    ids=["bf16", "fp8", "mxfp4"],
)
def test_the_layer_uses_what_the_command_chose(python, tmp_path, extra, kind):
    options = *SIZES, "--max-tokens", "20", "--dir", "cache", "-o", "choices.json", *extra
    result = python("-m", "tilekit", "tune-moe", *options)
    entries = json.loads((tmp_path / "choices.json").read_text())["entries"]
    assert len(entries) == 2 and not result.stderr
    script = f"""
        import json, torch, tilekit
        from tilekit.moe import *
        from tilekit.moe.kernels.gemm import grouped_gemm
        tilekit.jit_cache.enable("cache")
        shapes = (20, 128), (4, 256, 128), (4, 128, 128)
        x, *stacks = (torch.ones(shape).cuda().bfloat16() for shape in shapes)
        stacks = map({kind}.quantize, stacks) if {bool(extra)} else stacks
        routing = MoeRouting(torch.zeros(20, 2).cuda().int(), 4)
        assert (expert_layer(x, *stacks, routing, torch.ones(20, 2).cuda()) == 2**22).all()
        for key in grouped_gemm.specializations:
            print(json.dumps({{n[6:]: v for n, v in key.constants.items() if n[:6] == "tiles."}}))
    """
    assert sorted(python(script=script).stdout.splitlines()) == sorted(e["config"] for e in entries)
