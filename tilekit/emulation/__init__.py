"""Runs code written for plain cuTile on the reference backend, with no GPU and no changes."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import cupy_on_cpu, cutile_on_cpu, other_libraries, timing, torch_on_cpu
from .device import Gpu
from .patches import Patches

_PRETENDED = "sm_100"
"""What a program is told that its GPU is, unless a target is named. It has every common dtype."""
active: list[Gpu] = []
"""The pretended GPU, while there is one."""


@contextmanager
def plain_cutile_on_cpu(
    target: str | None = None, multiprocessors: int | None = None
) -> Iterator[None]:
    """Everything that this changes is put back when the block ends."""
    with Patches() as patches:
        gpu = Gpu(*divmod(int((target or _PRETENDED).removeprefix("sm_")), 10))
        gpu = gpu._replace(multiprocessors=multiprocessors or gpu.multiprocessors)
        timing.install(patches)
        cutile_on_cpu.install(patches, target, gpu)
        patches.after_import("torch", lambda torch: torch_on_cpu.install(patches, torch, gpu))
        cupy_on_cpu.install(patches, gpu)
        other_libraries.install(patches)
        patches.callback(active.pop)
        active.append(gpu)
        yield
