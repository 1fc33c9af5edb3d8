"""tilekit's pytest plugin. It stands outside the package, so that loading it imports nothing."""

from collections.abc import Iterator
from typing import Any

import pytest

_INSTALLED = pytest.StashKey[bool]()
_FLAG: dict[str, Any] = {"action": "store_true"}
_OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "cpu": (_FLAG, "run plain cuTile code on the reference backend"),
    "target": ({"metavar": "SM"}, "the GPU that --tilekit-cpu claims to be, such as sm_80"),
    "sanitize": (_FLAG, "run every reference launch sanitized"),
    "keep-going": (_FLAG, "sanitize, collect the findings, and fail at the end"),
    "orders": ({"type": int, "metavar": "N"}, "sanitize each launch in N more orders of blocks"),
    "sarif": ({"metavar": "PATH"}, "sanitize, and write the findings as SARIF"),
    "padding": ({"choices": ("zero", "huge", "nan")}, "what undetermined padding reads as"),
    "exact-mma": ({"metavar": "SM"}, "give the bits of this GPU's tensor cores (sm_90)"),
    "coverage": (_FLAG, "list the kernels launched, and their lines that never ran"),
    "compare": (_FLAG, "repeat the GPU's launches on the reference backend, sanitized"),
    "compare-mib": ({"type": float, "metavar": "MIB"}, "the largest launch to repeat (64)"),
    "compare-seconds": ({"type": float, "metavar": "S"}, "the time to spend on each kernel (10)"),
    "manifest": ({"metavar": "PATH"}, "save the keys that the tests used as a manifest"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilekit")
    for name, (form, text) in _OPTIONS.items():
        group.addoption(f"--tilekit-{name}", default=None, help=text, **form)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may already touch the GPU, so this cannot wait for pytest_configure."""
    _install(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a usable GPU, and is skipped without one")
    _install(config, config.option)  # a plugin that a conftest loads has missed the hook above


def _install(config: pytest.Config, parsed: Any) -> None:
    names = (name.replace("-", "_") for name in _OPTIONS)
    options = {name: getattr(parsed, f"tilekit_{name}") for name in names}
    if _INSTALLED not in config.stash and any(value is not None for value in options.values()):
        from tilekit.testing import plugin

        config.stash[_INSTALLED] = True
        plugin.install(config, options)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import tilekit

        if not (gpu := tilekit.gpu_status()):
            pytest.skip(str(gpu.reason))


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def tilekit_backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the test once on each backend. Host arrays are copied to the GPU and back."""
    import tilekit

    with tilekit.backend(request.param):
        yield request.param
