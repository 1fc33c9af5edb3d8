"""The CUDA driver."""

from .devices import (
    architectures,
    current_device,
    device,
    device_count,
    device_of,
    load_kernel,
    on_device,
)
from .libcuda import call, check, current_context, get, has_device, library
from .lifetimes import keep_alive, keep_with_graph, release_finished
from .streams import LEGACY_STREAM, is_capturing, order, outside_capture

__all__ = [
    "LEGACY_STREAM", "architectures", "call", "check", "current_context", "current_device",
    "device", "device_count", "device_of", "get", "has_device", "is_capturing", "keep_alive",
    "keep_with_graph", "library", "load_kernel", "on_device", "order", "outside_capture",
    "release_finished",
]  # fmt: skip
