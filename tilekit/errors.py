"""tilekit's own errors. cuTile's compile errors pass through unchanged."""

from tilekit_reference.errors import (
    DeadlockError,
    InvalidKernelError,
    KernelError,
    TilekitError,
)

__all__ = [
    "ArgumentError", "CompilerError", "DeadlockError", "GpuError", "InvalidKernelError",
    "KernelError", "RecompileError", "TilekitError",
]  # fmt: skip


class ArgumentError(TilekitError, TypeError, ValueError):
    """An argument cannot be used. Nothing has been written."""


class CompilerError(TilekitError):
    """tileiras is missing, unsuitable, or failed."""


class GpuError(TilekitError):
    """The driver or the GPU is missing, unsuitable, or failed."""


class RecompileError(TilekitError):
    """A launch needs a compile where none is allowed."""
