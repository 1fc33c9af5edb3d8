"""Test cuTile kernels on any CPU, then serve them on the GPU, warmed and cached."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import jit_cache
from .arrays import ArraySpec
from .core.freezing import frozen
from .core.keys import CacheKey
from .core.modes import backend, exact_mma, schedule
from .core.parameters import ConstantGrid
from .core.specialization import counters
from .errors import RecompileError, TilekitError
from .kernel import TileKernel, tile_kernel
from .support.version import VERSION

if TYPE_CHECKING:
    from . import debug
    from .backends.cuda.context import CutileContext
    from .backends.cuda.status import gpu_status
    from .backends.cuda.transfer import to_device, to_host
    from .debug import SanitizerError, sanitize
    from .serving.bundle import export_bundle, load_bundle
    from .serving.manifest import save_manifest
    from .serving.torch_ops import custom_op
    from .serving.warmup import warmup_manifest, warmup_many
    from .tuning.autotuner import autotune
    from .tuning.benchmarking import benchmark
    from .tuning.choices import load_choices, save_choices
    from .tuning.configs import Config
    from .warmup.warming import warming

__version__ = VERSION

__all__ = [
    "ArraySpec",
    "CacheKey",
    "Config",
    "ConstantGrid",
    "CutileContext",
    "RecompileError",
    "SanitizerError",
    "TileKernel",
    "TilekitError",
    "autotune",
    "backend",
    "benchmark",
    "counters",
    "custom_op",
    "debug",
    "exact_mma",
    "export_bundle",
    "frozen",
    "gpu_status",
    "jit_cache",
    "load_bundle",
    "load_choices",
    "sanitize",
    "save_choices",
    "save_manifest",
    "schedule",
    "tile_kernel",
    "to_device",
    "to_host",
    "warming",
    "warmup_manifest",
    "warmup_many",
]

# Imported on first use, so that a server reaches its first launch sooner.
_LAZY = {
    "Config": "tuning.configs",
    "autotune": "tuning.autotuner",
    "benchmark": "tuning.benchmarking",
    "load_choices": "tuning.choices",
    "save_choices": "tuning.choices",
    "SanitizerError": "debug",
    "export_bundle": "serving.bundle",
    "load_bundle": "serving.bundle",
    "sanitize": "debug",
    "save_manifest": "serving.manifest",
    "CutileContext": "backends.cuda.context",
    "gpu_status": "backends.cuda.status",
    "custom_op": "serving.torch_ops",
    "to_device": "backends.cuda.transfer",
    "to_host": "backends.cuda.transfer",
    "warming": "warmup.warming",
    "warmup_manifest": "serving.warmup",
    "warmup_many": "serving.warmup",
}


def __getattr__(name: str) -> Any:
    if name in ("debug", "moe", "testing"):
        return import_module(f".{name}", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
