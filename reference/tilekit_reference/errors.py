"""The errors of reading and of running Tile IR, and the base that tilekit's errors share."""


class TilekitError(Exception):
    """Base of tilekit's own errors."""


class BytecodeError(TilekitError):
    """The bytes are not Tile IR that this decoder reads."""


class InvalidKernelError(TilekitError):
    """The kernel is one that the GPU's compiler refuses, or that no single CPU can run."""


class KernelError(TilekitError):
    """A block failed while it ran."""


class DeadlockError(KernelError):
    """Every unfinished block waits for a write that no block will make."""
