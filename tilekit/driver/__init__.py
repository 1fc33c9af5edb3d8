"""The CUDA driver."""

from .devices import (
    architectures,
    current_device,
    device,
    device_count,
    device_of,
    load_kernel,
    on_device,
    rates,
    unload_kernel,
)
from .libcuda import call, check, current_context, get, has_device, library
from .lifetimes import keep_alive, keep_with_graph, release_finished
from .streams import (
    LEGACY_STREAM,
    end_capture,
    is_capturing,
    is_same_stream,
    order,
    outside_capture,
)

__all__ = [
    "LEGACY_STREAM",
    "architectures",
    "call",
    "check",
    "current_context",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "end_capture",
    "get",
    "has_device",
    "is_capturing",
    "is_same_stream",
    "keep_alive",
    "keep_with_graph",
    "library",
    "load_kernel",
    "on_device",
    "order",
    "outside_capture",
    "rates",
    "release_finished",
    "unload_kernel",
]  # fmt: skip
