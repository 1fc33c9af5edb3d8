"""For tests of programs that use CuPy."""

import sys


def without_real_cupy(monkeypatch):
    """Has emulation use its stand-in, also where the real CuPy is loaded and has a GPU."""
    for name in [name for name in sys.modules if name.startswith("cupy")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("tilekit.driver.has_device", lambda: False)
