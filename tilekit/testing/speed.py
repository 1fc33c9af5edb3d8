"""A check on speed that needs no GPU."""

from typing import Any

from ..core import modes
from ..inspection.report import compile_aside, examine
from ..kernel import TileKernel, kernel_of
from ..launcher import describe


def assert_no_spills(
    kernel: TileKernel, grid: Any, /, *args: Any, target: str | None = None, **kwargs: Any
) -> None:
    """Asserts that the launch's tiles fit in registers, by default on sm_90. It needs tileiras."""
    __tracebackhide__ = True
    family = kernel_of(kernel).family
    target = target or modes.current.get().target or "sm_90"
    with modes.backend("cuda", target):
        _, grid, _, arguments, *_ = describe(kernel[grid], args, kwargs)
    cubin = compile_aside(family, arguments.key, target)
    for advice in examine(cubin, target, grid, arguments, None).advice:
        if advice.kind == "spill":
            raise AssertionError(f"Kernel {arguments.key.kernel} spills on {target}.\n{advice}")
