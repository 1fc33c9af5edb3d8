import gc
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

import recorded_driver
import tilekit
from small_kernels import STORED
from tilekit.ops import operation
from tilekit.tuning import choices

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# With torch and transformers loaded, collecting as often as usual takes a tenth of the time.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def nothing_stored():
    yield
    tilekit.jit_cache.disable()
    choices._known.clear()
    choices.generation[0] += 1


@pytest.fixture
def replan(monkeypatch):
    """Replaces a rule that plans follow, and forgets the plans that were made without it."""

    def patch(module, name, value):
        monkeypatch.setattr(module, name, value)
        operation._kept_plans.cache_clear()
        choices.generation[0] += 1

    yield patch
    operation._kept_plans.cache_clear()


@pytest.fixture
def python(tmp_path):
    """Runs a script, or command-line arguments, in a new interpreter inside tmp_path."""

    def run(*arguments, script=None, check=True, stdin="", **environment):
        if script:
            (tmp_path / "script.py").write_text(textwrap.dedent(script))
        result = subprocess.run(
            [sys.executable, *map(str, arguments or ["script.py"])],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def root():
    return Path(__file__).parent.parent


@pytest.fixture
def project(tmp_path):
    """A kernel's module, with the manifest and bundle that release 0.1 made of it."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "bundle-v1.zip", tmp_path / "kernels.bundle")
    return tmp_path


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def recorder(monkeypatch, device):
    return recorded_driver.install(monkeypatch, has_gpu=device == "cuda")


@pytest.fixture
def recorded():
    """The operations that this test alone has run or warmed."""
    with patch.dict(operation.recorded, clear=True):
        yield operation.recorded


@pytest.fixture
def stand_in(monkeypatch):
    return recorded_driver.install(monkeypatch, has_gpu=False)
