"""Compilers that are too old, or whose parts do not match, and tilekit's own."""

import subprocess
import sys

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from test_compiler import compiles, fake_compiler

import tilekit
from tilekit.cli import main
from tilekit.compiler import installation, tileiras
from tilekit.errors import CompilerError


def site_with(folder, versions, requires=()):
    for name, version in versions.items():
        (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        needs = [f"Requires-Dist: {line}" for line in requires if name == "server"]
        (info / "METADATA").write_text("\n".join([f"Name: {name}", f"Version: {version}", *needs]))
    return fake_compiler(folder / installation.PROGRAMS, "exit 5")


def test_another_packages_pin_is_named_with_the_cure(tmp_path, monkeypatch, capsys):
    versions = dict(zip(installation.PACKAGES, ("13.5.79", "13.0.88", "13.5.37"), strict=True))
    path = site_with(tmp_path, versions | {"server": "1.0"}, ["nvidia-cuda-nvcc==13.0.88"])
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(path))
    with pytest.raises(CompilerError) as error:
        compiles()
    main(["doctor"])
    for said in (str(error.value), capsys.readouterr().out):
        assert "nvidia-cuda-nvcc is 13.0.88 (pinned by server)" in said
        assert "`tilekit install-compiler`" in said and "nvidia-nvvm is" not in said


def test_the_compiler_that_the_command_installs_is_preferred(tmp_path, monkeypatch, capsys):
    def pip(command):
        assert command[1:4] == ["-m", "pip", "install"] and "nvidia-nvvm==13.5.*" in command
        fake_compiler(tmp_path / command[command.index("--target") + 1] / installation.PROGRAMS)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", pip)
    assert main(["install-compiler"]) == 0 and "tileiras 13.5.7" in capsys.readouterr().out
    assert tileiras.locate()[0].is_relative_to(tmp_path)
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 1))
    assert main(["install-compiler"]) == 2 and "uv pip install" in capsys.readouterr().err


def product(x, out, WAITS: ct.Constant[bool]):
    if WAITS:
        ct.grid_dependency_control_wait()
    tile, zeros = ct.load(x, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)
    ct.store(out, (0, 0), ct.mma(tile, tile, zeros, use_fast_acc=x.dtype != ct.float16))


@pytest.mark.parametrize(
    ("version", "target", "dtype", "waits", "needed"),
    [
        ("13.2.1", "sm_100", ml_dtypes.float8_e4m3fn, False, "13.3"),
        ("13.2.1", "sm_89", ml_dtypes.float8_e4m3fn, False, "13.5"),
        ("13.4.1", "sm_89", ml_dtypes.float8_e4m3fn, False, "13.5"),
        ("13.3.1", "sm_90", np.float16, True, "13.4"),
        ("13.3.1", "sm_80", ml_dtypes.float8_e4m3fn, False, None),
    ],
)
def test_an_older_compiler_names_the_version_that_a_kernel_needs(
    tmp_path, monkeypatch, version, target, dtype, waits, needed
):
    path = fake_compiler(tmp_path, version=version)
    path.write_text(path.read_text().replace("=sm_80", f"={target}"))
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(path))
    with tilekit.backend("cuda", target=target), pytest.raises(ct.TileError) as error:
        tilekit.tile_kernel(product)[1].warmup(
            np.ones((64, 64), dtype), np.ones((64, 64), "f4"), waits
        )
    assert isinstance(error.value, CompilerError) == bool(needed)
    assert (f"needs tileiras {needed} or newer" if needed else "not supported") in str(error.value)
