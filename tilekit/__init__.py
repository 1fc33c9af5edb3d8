"""Test cuTile kernels on any CPU, then serve them on the GPU, warmed and cached."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import jit_cache
from .arrays import ArraySpec
from .errors import RecompileError, TilekitError
from .kernel import TileKernel, tile_kernel
from .keys import CacheKey
from .modes import backend, frozen, schedule
from .parameters import ConstantGrid
from .specialization import counters

if TYPE_CHECKING:
    from . import debug
    from .bundle import export_bundle, load_bundle
    from .debug import SanitizerError, sanitize
    from .gpu.context import CutileContext
    from .gpu.status import gpu_status
    from .manifest import save_manifest
    from .serving import warmup_manifest, warmup_many
    from .torch_ops import custom_op
    from .transfer import to_device, to_host

__version__ = "0.1.0"

__all__ = [
    "ArraySpec",
    "CacheKey",
    "ConstantGrid",
    "CutileContext",
    "RecompileError",
    "SanitizerError",
    "TileKernel",
    "TilekitError",
    "backend",
    "counters",
    "custom_op",
    "debug",
    "export_bundle",
    "frozen",
    "gpu_status",
    "jit_cache",
    "load_bundle",
    "sanitize",
    "save_manifest",
    "schedule",
    "tile_kernel",
    "to_device",
    "to_host",
    "warmup_manifest",
    "warmup_many",
]

# Imported on first use, so that a server reaches its first launch sooner.
_LAZY = {
    "SanitizerError": "debug",
    "export_bundle": "bundle",
    "load_bundle": "bundle",
    "sanitize": "debug",
    "save_manifest": "manifest",
    "CutileContext": "gpu.context",
    "gpu_status": "gpu.status",
    "custom_op": "torch_ops",
    "to_device": "transfer",
    "to_host": "transfer",
    "warmup_manifest": "serving",
    "warmup_many": "serving",
}


def __getattr__(name: str) -> Any:
    if name == "debug":
        return import_module(".debug", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
