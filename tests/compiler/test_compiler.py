"""Finding and running tileiras, and the persistent cache."""

import errno
import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda.tile as ct
import pytest

import tilekit
from small_kernels import STORED, new_add, vectors
from tilekit import TilekitError, jit_cache
from tilekit.compiler import tileiras


def compiles(target="sm_90", tile=16, **options):
    """How many compiles it takes to warm a new kernel."""
    before = tilekit.counters().compiles
    with tilekit.backend("cuda", target=target):
        new_add(**options)[2].warmup(*vectors(), tile)
    return tilekit.counters().compiles - before


def fake_compiler(directory, action="exit 1", version="13.5.7"):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "tileiras"
    answer = f"echo '=sm_80 =sm_90 V{version}'"
    path.write_text(f'#!/bin/sh\ncase "$1" in --*) {answer};; *) echo boom >&2; {action};; esac\n')
    path.chmod(0o755)
    return path


def test_the_search_order(tmp_path, monkeypatch):
    for name in ("CUTILE_TILEIRAS_PATH", "CUDA_TOOLKIT_PATH", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("PATH", str(fake_compiler(tmp_path / "path").parent))
    monkeypatch.setattr(tileiras, "_STANDARD_ROOT", tmp_path / "empty")
    with monkeypatch.context() as without_pip:
        without_pip.setattr(tileiras.importlib.util, "find_spec", lambda name: None)
        assert tileiras.locate() == (tmp_path / "path/tileiras", "PATH")
        monkeypatch.setenv("CUDA_HOME", str(fake_compiler(tmp_path / "home/bin").parent.parent))
        assert tileiras.locate()[0] == tmp_path / "home/bin/tileiras"
    monkeypatch.syspath_prepend(fake_compiler(tmp_path / "site/nvidia/cu13/bin").parents[3])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    assert tileiras.locate()[1] == "pip package"
    monkeypatch.setenv("CUDA_TOOLKIT_PATH", str(fake_compiler(tmp_path / "kit/bin").parent.parent))
    assert tileiras.locate()[0] == tmp_path / "kit/bin/tileiras"
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(fake_compiler(tmp_path)))
    assert tileiras.locate()[0] == tmp_path / "tileiras"
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(tmp_path))
    with pytest.raises(TilekitError, match="CUTILE_TILEIRAS_PATH"):
        compiles()


@pytest.mark.parametrize(
    ("action", "cause"),
    [("exit 3", "status 3"), ("kill -SEGV $$", "SIGSEGV"), ("sleep 60", "timed out")],
)
def test_a_failing_compiler_is_explained_and_nothing_is_cached(
    tmp_path, monkeypatch, action, cause
):
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(path := fake_compiler(tmp_path, action)))
    cache = jit_cache.enable(tmp_path / "cache")
    with ct.compiler_timeout(1), pytest.raises(TilekitError) as error:
        compiles()
    for part in ("add_body", "TILE=16", "sm_90", str(path), "13.5.7", "stderr: boom", cause):
        assert part in str(error.value)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("version", "target", "message"),
    [("13.2.1", "sm_90", "needs 13.3"), ("13.1.0", "sm_80", "needs 13.2"),
     ("13.5.0", "sm_100", "sm_100. It supports sm_80, sm_90")],
)  # fmt: skip
def test_an_unsuitable_compiler(tmp_path, monkeypatch, version, target, message):
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(fake_compiler(tmp_path, version=version)))
    with pytest.raises(TilekitError, match=f"{message}.*pip install"):
        compiles(target)


def test_nothing_is_written_until_the_cache_is_enabled(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert [compiles("sm_80"), compiles("sm_80")] == [1, 1] and not list(tmp_path.iterdir())


def test_entries_are_keyed_by_code_architecture_and_options(tmp_path):
    jit_cache.enable(tmp_path)
    variants = [{}, {"target": "sm_80"}, {"tile": 8}, {"opt_level": 1}, {"occupancy": 2}]
    assert [compiles(**variant) for variant in variants * 2] == [1] * 5 + [0] * 5


def test_a_damaged_entry_is_rebuilt(tmp_path):
    jit_cache.enable(tmp_path)
    compiles()
    (entry,) = tmp_path.iterdir()
    data = entry.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in (3, 60, len(data) - 9)]
    for damaged in (b"", data[:-1], *flipped):
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [1, 0]


def test_the_least_recently_used_entry_is_evicted(tmp_path):
    jit_cache.enable(tmp_path)
    compiles(tile=4), compiles(tile=8)
    size = max(entry.size for entry in jit_cache.entries())
    for entry in jit_cache.entries():
        os.utime(entry.path, (1, 1))
    jit_cache.enable(tmp_path, max_bytes=int(2.5 * size))
    assert [compiles(tile=tile) for tile in (4, 16, 4, 16, 8)] == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_only_warns(tmp_path, monkeypatch, code):
    def refuse(path, mode="r", *args, real=Path.open, **kwargs):
        if path.parent == tmp_path and mode != "rb":
            raise OSError(code, os.strerror(code))
        return real(path, mode, *args, **kwargs)

    jit_cache.enable(tmp_path)
    monkeypatch.setattr(Path, "open", refuse)  # permissions would not stop root
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        assert compiles() == 1


def test_the_default_directory_is_private(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "home").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/is/ignored")
    directory = jit_cache.enable_default()
    assert directory == tmp_path / "real/.cache/tilekit"
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    for exposed in (directory, directory.parent):
        exposed.chmod(0o777)
        with pytest.raises(TilekitError, match=f"{exposed} is writable by others"):
            jit_cache.enable_default()
        assert stat.S_IMODE(jit_cache.enable(exposed).stat().st_mode) == 0o777
        exposed.chmod(0o700)
    with monkeypatch.context() as as_other, pytest.raises(TilekitError, match="another user"):
        as_other.setattr(os, "geteuid", lambda: 4242)
        jit_cache.enable_default()
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    with pytest.raises(TilekitError, match="Cannot create"):
        jit_cache.enable_default()


WARM = """
    import os, pathlib, numpy as np, tilekit, shipped
    if os.environ.get("DIE"):
        pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9)
    tilekit.jit_cache.enable("cache")
    with tilekit.backend("cuda", target="sm_90"):
        shipped.scale[1].warmup(np.ones(32, np.float32), 2)
    print(tilekit.counters().compiles)
"""


def test_processes_share_one_compile_and_never_a_stale_one(tmp_path, python):
    source = Path(shutil.copy(STORED / "shipped.py", tmp_path))
    assert python(script=WARM, check=False, DIE=1).returncode == -9
    assert not jit_cache.entries(tmp_path / "cache")
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: int(python().stdout), range(8))) == 1
    for old, new in (("GAIN = 3", "GAIN = 40"), ("tile * GAIN", "tile + GAIN + 1")):
        source.write_text(source.read_text().replace(old, new))
        assert int(python().stdout) == 1


def test_a_stored_entry_still_opens():
    (entry,) = jit_cache.entries(STORED)
    assert (entry.kernel, entry.architecture) == ("scale", "sm_90")


def test_a_failure_says_whether_the_installation_or_the_kernel_is_at_fault(
    tmp_path, monkeypatch, python
):
    real = tileiras.locate()[0]
    picky = f'grep -q add_body "$1" && exit 5; exec {real} "$@"'
    for name, action, blame in (
        ("picky", picky, "this kernel is"),
        ("broken", "exit 5", "installation is"),
    ):
        monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(fake_compiler(tmp_path / name, action)))
        with pytest.raises(TilekitError, match=f"{blame} at fault"):
            compiles()
        facts = json.loads(
            python("-m", "tilekit", "doctor", "--json", CUDA_VISIBLE_DEVICES="").stdout
        )
        assert facts["tileiras"]["ok"] == (name == "picky")


@pytest.mark.parametrize(("version", "target"), [("13.2.1", "sm_80"), ("13.3.1", "sm_90")])
def test_moe_compiles_to_the_bytecode_of_older_compilers(tmp_path, python, version, target):
    action = f'exec {tileiras.locate()[0]} "$@"'
    script = f"""
        import tilekit, tilekit.moe
        weights = [tilekit.ArraySpec((8, n, 64), "bfloat16") for n in (128, 64)]
        with tilekit.backend("cuda", target="{target}"):
            print(tilekit.moe.warmup_token_counts(1, 2, weights[0], down_weights=weights[1]))
    """
    result = python(script=script, CUTILE_TILEIRAS_PATH=fake_compiler(tmp_path, action, version))
    assert "warm, 0 failed" in result.stdout


def test_the_moe_code_for_the_oldest_compiler_is_right(python):
    """The interpreter reads the newest bytecode only, so the kernels are told another version."""
    script = """
        import sys, types, numpy as np, tilekit
        from ml_dtypes import bfloat16
        from tilekit.moe import MoeRouting, expert_layer, kernels
        rng = np.random.default_rng(0)
        shapes = (260, 8), (2, 16, 8), (2, 8, 8)
        x, gate_up, down = (rng.random(shape).astype(bfloat16) for shape in shapes)
        routing, scales = MoeRouting(rng.integers(0, 2, (260, 1)), 2), np.ones((260, 1), np.float32)
        if sys.argv[1:]:
            exporting = types.ModuleType("exporting")
            exporting.get = lambda: "13.2"
            kernels.gemm.frontend = types.ModuleType("frontend")
            kernels.gemm.frontend.exporting = exporting
        with tilekit.sanitize():
            print(expert_layer(x, gate_up, down, routing, scales).tolist())
    """
    assert python(script=script).stdout == python("script.py", "oldest").stdout
