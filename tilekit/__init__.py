"""Test cuTile kernels on any CPU, then serve them on the GPU, warmed and cached."""

from tilekit_reference.sanitizer import SanitizerError

from . import debug, jit_cache
from .arrays import ArraySpec
from .bundle import export_bundle, load_bundle
from .debug import sanitize
from .errors import RecompileError, TilekitError
from .gpu.context import CutileContext
from .gpu.status import gpu_status
from .kernel import TileKernel, tile_kernel
from .keys import CacheKey
from .manifest import save_manifest
from .modes import backend, frozen, schedule
from .parameters import ConstantGrid
from .serving import warmup_manifest, warmup_many
from .specialization import counters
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
