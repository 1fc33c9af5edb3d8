"""Bundles serve without a compiler, and never serve the wrong code."""

import json
import os
import re
import sys
import zipfile

import cuda.tile as ct
import pytest

import tilekit
from tilekit import TilekitError

SERVER = """
    import numpy as np, tilekit, shipped
    keys = tilekit.load_bundle("kernels.bundle")
    assert keys == shipped.scale.specializations and len(keys) == 2
    if tilekit.gpu_status():
        with tilekit.frozen(), tilekit.backend("cuda"):
            shipped.scale[2, tilekit.CutileContext()](x := np.ones(32, np.float32), 16)
        assert (x == 48).all()
        print("served")
    assert tilekit.counters().compiles == 0
"""


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_bundle_made_without_a_gpu_serves_without_a_compiler(project, python, on_gpu):
    targets = [f"--target={t}" for t in {"sm_80", tilekit.gpu_status().architecture or "sm_90"}]
    command = "-m", "tilekit", "bundle", "manifest-v1.json", "-o", "kernels.bundle"
    python(*command, *targets, CUDA_VISIBLE_DEVICES="")
    hidden = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    output = python(script=SERVER, CUTILE_TILEIRAS_PATH="/missing", **hidden).stdout
    assert ("served" in output) == on_gpu


def test_a_stored_bundle_survives_comments_and_not_a_changed_global(project, python):
    source = project / "shipped.py"
    source.write_text("# moved down a line\n" + source.read_text())
    python(script=SERVER, CUDA_VISIBLE_DEVICES="")
    source.write_text(source.read_text().replace("GAIN = 3", "GAIN = 40"))
    errors = python(script=SERVER, check=False, CUDA_VISIBLE_DEVICES="").stderr
    assert "does not match the source of kernel shipped:scale" in errors


def test_damaged_bundles(project):
    path = project / "kernels.bundle"
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        inside_a_cubin = archive.infolist()[1].header_offset + 200
    flipped = data[:inside_a_cubin] + bytes([data[inside_a_cubin] ^ 1]) + data[inside_a_cubin + 1 :]
    for damaged in (b"", data[: len(data) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(TilekitError, match="no intact tilekit bundle"):
            tilekit.load_bundle(path)


def test_a_bundle_names_its_makers_and_no_path(project, python, root):
    python("-m", "tilekit", "bundle", "manifest-v1.json", "-o", "new.bundle", "--target=sm_90")
    with zipfile.ZipFile(project / "new.bundle") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
        made_with = json.loads(archive.read("index.json"))["made_with"]
    for path in (project, root, sys.prefix, "/tmp/", "shipped.py"):
        assert os.fsencode(path) not in contents
    assert (made_with["tilekit"], made_with["cuda_tile"]) == (tilekit.__version__, ct.__version__)
    assert re.fullmatch(r"13\.\d+\.\d+", made_with["tileiras"])


def test_a_cubin_is_never_older_than_its_fingerprint(project, python):
    script = """
        import sys, zipfile, tilekit, shipped
        if sys.argv[1] == "late.bundle":
            tilekit.export_bundle("manifest-v1.json", "stale.bundle", "sm_90")
        shipped.GAIN = 5
        tilekit.export_bundle("manifest-v1.json", sys.argv[1], "sm_90")
        print(sorted(zipfile.ZipFile(sys.argv[1]).namelist()))
    """
    late, fresh = (
        python("script.py", f"{name}.bundle", script=script) for name in ("late", "fresh")
    )
    assert late.stdout == fresh.stdout
    assert str(sorted(zipfile.ZipFile(project / "stale.bundle").namelist())) not in late.stdout


def test_an_edited_index_names_the_entry(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "shipped", raising=False)
    target = tilekit.gpu_status().architecture or "sm_90"
    tilekit.export_bundle(project / "manifest-v1.json", path := project / "new.bundle", target)
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    first, second = (row["source"] for row in json.loads(files["index.json"])["code"])
    for old, new in [
        (first, second),
        ('"written": [0]', '"written": []'),
        ("float32", "f32"),
        ("float32", "float16"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(
                    name, data.replace(old.encode(), new.encode()) if name == "index.json" else data
                )
        with pytest.raises(TilekitError, match="scale"):
            tilekit.load_bundle(path)
