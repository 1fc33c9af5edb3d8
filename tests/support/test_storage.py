"""tilekit never destroys a file that is not its own."""

import os
import stat

import numpy as np
import pytest

import tilekit
from small_kernels import new_add, vectors
from tilekit import TilekitError, jit_cache


@pytest.fixture
def kernels():
    add = new_add()
    add[2].warmup(*vectors(dtype=np.int16))
    return [add]


def test_the_cache_clears_and_evicts_only_its_own_files(tmp_path):
    foreign = ["editor.tkconfig", "notes.tkc.md", "model.tkc", "model.tkc.lock"]
    for name in foreign:
        (tmp_path / name).write_text("mine")
        os.utime(tmp_path / name, (1, 1))
    for limit, kept in ((1, 0), (2**30, 1)):
        jit_cache.enable(tmp_path, max_bytes=limit)
        with tilekit.backend("cuda", target="sm_90"):
            new_add()[2].warmup(*vectors())
        assert jit_cache.clear() == kept
        assert {path.name for path in tmp_path.iterdir()} == set(foreign)


def test_saving_goes_through_a_symlink_and_keeps_the_mode(tmp_path, kernels):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    link.symlink_to(real)
    tilekit.save_manifest(link, [])
    real.chmod(0o640)
    tilekit.save_manifest(link, kernels)
    assert link.is_symlink() and "add_body" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_another_kind_of_file_is_refused_or_kept(tmp_path, kernels):
    script, settings = tmp_path / "train.py", tmp_path / "settings.json"
    script.write_text("work"), settings.write_text("{}")
    with pytest.raises(TilekitError, match="train.py exists and is no tilekit manifest"):
        tilekit.save_manifest(script, kernels)
    with pytest.warns(RuntimeWarning, match="What it held is now in"):
        tilekit.save_manifest(settings, kernels)
    with pytest.raises(TilekitError, match="is no tilekit bundle"):
        tilekit.export_bundle(settings, settings, "sm_90")
    (kept,) = tmp_path.glob("*.bak")
    assert (script.read_text(), kept.read_text()) == ("work", "{}")


@pytest.mark.parametrize(
    "command",
    [
        ("tilekit", "run", "--report", "train.py", "other.py"),
        ("pytest", "-p", "pytest_tilekit", "--tilekit-manifest", "train.py"),
    ],
)
def test_a_forgotten_file_name_does_not_cost_the_script(python, tmp_path, command):
    for name in ("train.py", "other.py"):
        (tmp_path / name).write_text("print('ran')")
    result = python("-m", *command, check=False)
    assert result.returncode and "left alone" in result.stderr and "ran" not in result.stdout
    assert (tmp_path / "train.py").read_text() == "print('ran')"
