"""The CUDA driver."""

from .devices import current_device, device, device_of, load_kernel, on_device
from .libcuda import call, check, get, has_device, library
from .lifetimes import keep_alive, release_finished
from .streams import LEGACY_STREAM, is_capturing, order, outside_capture

__all__ = [
    "LEGACY_STREAM", "call", "check", "current_device", "device", "device_of", "get", "has_device",
    "is_capturing", "keep_alive", "library", "load_kernel", "on_device", "order", "outside_capture",
    "release_finished",
]  # fmt: skip
