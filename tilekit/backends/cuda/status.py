"""Answers whether the GPU is usable, and if not, why."""

from dataclasses import dataclass

from ... import driver
from ...errors import TilekitError
from .context import CutileContext


@dataclass(frozen=True)
class GpuStatus:
    """True if kernels can be compiled for the GPU and launched on it."""

    usable: bool
    reason: str | None = None
    name: str | None = None
    architecture: str | None = None

    def __bool__(self) -> bool:
        return self.usable


def gpu_status(device: int | None = None) -> GpuStatus:
    """Never raises."""
    name = architecture = None
    try:
        number = driver.current_device() if device is None else device
        name, architecture, _ = driver.device(number)
        CutileContext(number)
    except (TilekitError, OSError, TypeError) as error:
        return GpuStatus(False, str(error), name, architecture)
    return GpuStatus(True, None, name, architecture)
