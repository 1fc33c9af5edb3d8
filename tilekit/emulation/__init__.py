"""Runs code written for plain cuTile on the reference backend, with no GPU and no changes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from .. import driver
from . import cupy_on_cpu, cutile_on_cpu, torch_on_cpu
from .patches import Patches

_PRETENDED = "sm_100"
"""What a program is told that its GPU is, unless a target is named. It has every common dtype."""


@contextmanager
def plain_cutile_on_cpu(target: str | None = None) -> Iterator[None]:
    """Everything that this changes is put back when the block ends."""
    with Patches() as patches:
        capability = divmod(int((target or _PRETENDED).removeprefix("sm_")), 10)
        cutile_on_cpu.install(patches, target, capability)
        patches.after_import(
            "torch", lambda torch: torch_on_cpu.install(patches, torch, capability)
        )
        if "cupy" not in sys.modules and not (driver.has_device() and find_spec("cupy")):
            patches.item(sys.modules, "cupy", cupy_on_cpu.module())
        yield
