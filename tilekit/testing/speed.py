"""A check on speed that needs no GPU."""

from typing import Any

from ..core import modes
from ..errors import ArgumentError
from ..inspection.report import compile_aside, examine
from ..kernel import TileKernel
from ..launcher import resolved


def assert_no_spills(
    kernel: TileKernel, grid: Any, /, *args: Any, target: str | None = None, **kwargs: Any
) -> None:
    """Asserts that the launch's tiles fit in registers, by default on sm_90. It needs tileiras."""
    __tracebackhide__ = True
    if not isinstance(kernel, TileKernel):
        raise ArgumentError(f"`kernel` is {kernel!r}. Pass what tile_kernel returns.")
    target = target or modes.current.get().target or "sm_90"
    with modes.backend("cuda", target):
        launcher, args, kwargs = resolved(kernel[grid], args, kwargs)
    arguments = launcher._arguments(args, kwargs)
    cubin = compile_aside(kernel._family, arguments.key, target)
    for advice in examine(cubin, target, launcher._grid, arguments, None).advice:
        if advice.kind == "spill":
            raise AssertionError(f"Kernel {arguments.key.kernel} spills on {target}.\n{advice}")
