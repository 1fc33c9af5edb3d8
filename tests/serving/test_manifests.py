"""Whatever tilekit saved it can load, and never as the wrong code."""

import dataclasses
import enum
import json
import re

import cuda.tile as ct
import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilekit
from small_kernels import Affine, Sign, everything, new_add, vectors
from tilekit import TilekitError, tile_kernel
from tilekit.moe import MoeInputMode, MoeRouting, routed_grouped_matmul
from tilekit.serving import manifest


def test_a_manifest_holds_every_kind_of_key(tmp_path):
    a, b, _ = vectors(8)
    tuned = everything.replace_hints(occupancy=ct.ByTarget(sm_90=2))
    args = (
        Affine(a, 0.5, 3),
        (b, (32,)),
        a,
        5,
        True,
        np.ones((2, 4), "f4"),
        (8,),
        Sign.PLUS,
        ct.float32,
    )
    key = tuned[1].warmup(*args)
    count = tilekit.save_manifest(tmp_path / "m.json", [everything])
    assert count == len(everything.specializations)
    report = tilekit.warmup_manifest(tmp_path / "m.json")
    assert key in [result.key for result in report.results] and not report.failures


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("{", "no intact tilekit manifest"),
        ("[]", "no intact tilekit manifest"),
        ('{"format": "tilekit manifest", "version": 4}', "version 4.*Upgrade"),
    ],
)
def test_bad_manifests(tmp_path, text, message):
    if text:
        (tmp_path / "m.json").write_text(text)
    with pytest.raises(TilekitError, match=message):
        tilekit.warmup_manifest(tmp_path / "m.json")


def test_a_kernel_without_a_name_is_found_while_it_lives(tmp_path):
    @tile_kernel
    def local(out):
        ct.store(out, (0,), 1.0)

    local[1](np.zeros(1))
    tilekit.save_manifest(path := tmp_path / "m.json", [local])
    assert not tilekit.warmup_manifest(path).failures
    path.write_text(path.read_text().replace("test_manifests:", "gone:"))
    assert "gone:" in str(tilekit.warmup_manifest(path).failures[0].error)


def test_each_kernel_of_a_factory_is_warmed_with_its_own_keys(tmp_path):
    def make(shape):
        index = (0,) * len(shape)

        @tile_kernel
        def fill(x):
            ct.store(x, index, ct.ones(shape, ct.int32))

        return fill

    shapes, path = [(4,), (8,), (4, 4)], tmp_path / "m.json"
    kernels = list(map(make, shapes))
    for kernel, shape in zip(kernels, shapes, strict=True):
        kernel[1](np.zeros([2 * side for side in shape], np.int32))
    tilekit.save_manifest(path, kernels)
    fresh = list(map(make, shapes))
    tilekit.warmup_manifest(path).check()
    assert [k.specializations for k in fresh] == [k.specializations for k in kernels]


def test_flags_and_types_made_inside_a_function(tmp_path):
    Steps = enum.Flag("Steps", "BIAS RELU")

    @dataclasses.dataclass(frozen=True)
    class Local:
        steps: Steps

    @tile_kernel
    def flagged(x, local):
        ct.store(x, (0,), 1)

    for steps in (Steps(0), Steps.BIAS, Steps.BIAS | Steps.RELU):
        flagged[1](np.zeros(1, np.int32), Local(steps))
    tilekit.save_manifest(tmp_path / "m.json", [flagged])
    report = tilekit.warmup_manifest(tmp_path / "m.json").check()
    assert {result.key for result in report.results} == set(flagged.specializations)


MODULE = """
import dataclasses, cuda.tile as ct, tilekit
@dataclasses.dataclass(frozen=True)
class Size:
    {}: int
    {}: int
@tilekit.tile_kernel
def k(out, size, {}, {}):
    ct.store(out, (0,), rows + size.width)
"""


@pytest.mark.parametrize(
    "names", [("width", "height", "columns", "rows"), ("height", "width", "rows", "columns")]
)
def test_reordered_parameters_or_fields_are_refused(python, tmp_path, names):
    (tmp_path / "mod.py").write_text(MODULE.format("width", "height", "rows", "columns"))
    script = """
        import numpy as np, tilekit, mod
        mod.k[1](np.zeros(1, np.int32), mod.Size(1, 2), 3, 4)
        tilekit.save_manifest("m.json")
    """
    python(script=script, PYTHONDONTWRITEBYTECODE=1)
    (tmp_path / "mod.py").write_text(MODULE.format(*names))
    result = python("-c", "import tilekit; print(tilekit.warmup_manifest('m.json'))")
    assert re.search(r"mod:k FAILED.*saved for parameters.*now has", result.stdout)


def test_the_moe_calls_are_planned_again_for_the_target(python, tmp_path):
    script = """
        import sys, numpy as np, tilekit
        from ml_dtypes import bfloat16
        from tilekit.moe import *
        x, weights = np.ones(4 * 64 + 1, bfloat16)[1:].reshape(4, 64), np.ones((2, 8, 64), bfloat16)
        def call(function, tokens):
            routing = MoeRouting(tilekit.ArraySpec((tokens, 2), "int32"), 2)
            return function(x[:tokens], weights, routing, MoeInputMode.TOKEN_ROWS)
        if sys.argv[1] == "save":
            for tokens in (1, 2, 4):
                routing = MoeRouting(np.zeros((tokens, 2), np.int32), 2)
                routed_grouped_matmul(x[:tokens], weights, routing, MoeInputMode.TOKEN_ROWS)
            tilekit.save_manifest("m.json")
        else:
            with tilekit.backend("cuda", target="sm_80"):
                tilekit.warmup_manifest("m.json").check()
                compiles = tilekit.counters().compiles
                call(warmup_routed_grouped_matmul, 4)
            assert tilekit.counters().compiles == compiles == 2
    """
    python("script.py", "save", script=script)
    entries = json.loads((tmp_path / "m.json").read_text())["entries"]
    stored = [(entry["operation"], entry["tokens"]) for entry in entries]
    assert stored == [(name, [[1, 2], [4, 4]]) for name in ("moe.matmul", "moe.route")]
    python("script.py", "warm")


def edits(value):
    """Each way to put a wrong value in one place of a JSON document."""
    yield from (None, "text", -1, [], {})
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for place, item in items:
        for edited in edits(item):
            copy = value.copy()
            copy[place] = edited
            yield copy


def test_any_edit_gives_a_clear_error_or_a_valid_entry(tmp_path):
    add, path = new_add(occupancy=2), tmp_path / "m.json"
    add[2](*vectors())
    routing = MoeRouting(np.zeros((1, 1), np.int32), 1)
    routed_grouped_matmul(
        np.ones((1, 8), bfloat16), np.ones((1, 8, 8), bfloat16), routing, MoeInputMode.TOKEN_ROWS
    )
    operation = next(entry for entry in manifest.used() if entry.get("operation") == "moe.matmul")
    refused = 0
    for entry in (*manifest.used([add]), operation):
        for edited in edits(entry):
            path.write_text(
                json.dumps({"format": "tilekit manifest", "version": 2, "entries": [edited]})
            )
            try:
                (read,) = manifest.read(path)
                found = manifest.calls(read) if "operation" in read else manifest.candidates(read)
                assert all(repr(getattr(item, "key", item)) for item in found)
            except TilekitError as error:
                assert "Entry `" in str(error) or "no intact" in str(error)
                refused += 1
    assert refused > 300
