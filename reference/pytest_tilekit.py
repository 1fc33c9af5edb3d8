"""tilekit's pytest plugin. It stands outside the package, so that loading it imports nothing."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilekit")
    group.addoption(
        "--tilekit-cpu", action="store_true", help="run plain cuTile code on the reference backend"
    )
    group.addoption(
        "--tilekit-sanitize", action="store_true", help="run every reference launch sanitized"
    )
    group.addoption(
        "--tilekit-manifest", metavar="PATH", help="save the keys that the tests used as a manifest"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may already touch the GPU, so this cannot wait for pytest_configure."""
    options, undo = early_config.known_args_namespace, ExitStack()
    early_config.add_cleanup(undo.close)
    if options.tilekit_cpu:
        from tilekit.emulation import plain_cutile_on_cpu

        undo.enter_context(plain_cutile_on_cpu())
    if options.tilekit_sanitize:  # the variable also reaches the tests' threads and processes
        undo.enter_context(pytest.MonkeyPatch.context()).setenv("TILEKIT_SANITIZE", "1")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a usable GPU, and is skipped without one")
    if config.getoption("tilekit_manifest") and getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("--tilekit-manifest sees one process only. Run it without -n.")
    if path := config.getoption("tilekit_manifest"):
        from tilekit.errors import ArgumentError
        from tilekit.serving import manifest
        from tilekit.support import storage

        try:
            storage.check_destination(Path(path), manifest.FORMAT)
        except ArgumentError as error:
            raise pytest.UsageError(f"--tilekit-manifest: {error}") from None


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import tilekit

        if not (gpu := tilekit.gpu_status()):
            pytest.skip(str(gpu.reason))


def pytest_sessionfinish(session: pytest.Session) -> None:
    if path := session.config.getoption("tilekit_manifest"):
        import tilekit

        tilekit.save_manifest(path)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def tilekit_backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the test once on each backend. Host arrays are copied to the GPU and back."""
    import tilekit

    with tilekit.backend(request.param):
        yield request.param
