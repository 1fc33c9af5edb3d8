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
