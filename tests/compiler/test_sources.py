"""Files that are edited while the program runs."""

import importlib
import sys

import numpy as np
import pytest

import tilekit

KERNEL = """import cuda.tile as ct, tilekit
from edited_helpers import shifted
def scaled(tile):
    return tile * 2
@tilekit.tile_kernel
def apply(x):
    ct.store(x, (0,), shifted(scaled(ct.load(x, (0,), (16,)))))
"""
HELPER = "def shifted(tile):\n    return tile + 1\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    paths = tmp_path / "edited_kernel.py", tmp_path / "edited_helpers.py"
    for path, text in zip(paths, (KERNEL, HELPER), strict=True):
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("edited_kernel"), *paths
    del sys.modules["edited_kernel"], sys.modules["edited_helpers"]


def result(module, length):
    module.apply[1](x := np.ones(length, np.float32))
    return x[0]


@pytest.mark.parametrize(
    "text", [KERNEL.replace("* 2", "* 30"), "# moved\n\n" + KERNEL, "def (", ""]
)
def test_new_keys_compile_the_text_that_was_imported(files, text):
    module, kernel, helpers = files
    kernel.write_text(text)
    assert result(module, 16) == 3
    helpers.write_text(HELPER.replace("+ 1", "+ 100"))
    assert result(module, 15) == 3


def test_a_reload_takes_the_new_text(files):
    module, kernel, _ = files
    kernel.write_text(KERNEL.replace("* 2", "* 30"))
    assert (result(module, 16), result(importlib.reload(module), 16)) == (3, 31)


def test_text_that_was_never_seen_is_an_error(files):
    module, _, helpers = files
    helpers.write_text(HELPER.replace("+ 1", "+ 100"))
    with pytest.raises(tilekit.TilekitError, match="edited_helpers.py has changed since shifted"):
        result(module, 16)
