"""Runs one launch in two ways, on copies, and compares what each wrote."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import SkipTest

from tilekit_reference.ir.bytecode import decode

from ..backends.cuda.status import gpu_status
from ..core import modes
from ..errors import ArgumentError
from ..kernel import TileKernel
from ..launcher import resolved
from ..tuning.tolerance import Tolerance
from . import recordings
from .replay import Replay, Results

_FP8_HINT = (
    "This kernel has an FP8 mma, which Hopper adds up in fewer bits than float32. To compare with"
    ' that arithmetic, call this under `with tilekit.exact_mma("sm_90"):`.'
)


class _Launch(Replay):
    def __init__(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not isinstance(kernel, TileKernel):
            raise ArgumentError(f"`kernel` is {kernel!r}. Pass what tile_kernel returns.")
        launcher = kernel[grid]
        launcher, args, kwargs = resolved(launcher, args, kwargs)
        arguments = launcher._arguments(args, kwargs)
        arguments.require_storage()
        super().__init__(launcher, arguments)

    def multiplies_fp8(self) -> bool:
        function = decode(self.launcher._kernel._family.get(self.arguments.key).export())
        products = (op for op in function.body.walk() if op.name == "mmaf")
        return any(op.operands[0].type.element.bits == 8 for op in products)

    def compare(
        self,
        ours: Results,
        theirs: Results,
        labels: Sequence[str],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        for name, other in theirs.items():
            if (excess := Tolerance(rtol, atol).excess(ours[name], other)).any():
                raise AssertionError(self.difference(name, excess, ours[name], other, labels))


def assert_backends_agree(
    kernel: TileKernel,
    grid: Any,
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    recording: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> None:
    """Asserts that the GPU and the reference backend write the same, leaving the arguments alone.

    With a GPU, the file `recording` receives its results. Without one, they are read from there;
    and with neither, the test is skipped by raising `unittest.SkipTest`.
    """
    __tracebackhide__ = True
    launch = _Launch(kernel, grid, args, kwargs)
    ours = launch.run("reference")
    identity = recordings.identity(launch.launcher._grid, launch.arguments) if recording else ""
    if gpu := gpu_status():
        theirs, label = launch.run("cuda"), "on the GPU"
        if recording:
            before = {view.name: view.on_host() for view in launch.arguments.views}
            recordings.save(Path(recording), identity, before, theirs)
    elif recording and Path(recording).exists():
        before = {view.name: view.on_host() for view in launch.arguments.views}
        theirs, label = recordings.load(Path(recording), identity, before), "in the recording"
    else:
        raise SkipTest(f"The backends were not compared, and there is no recording. {gpu.reason}")
    try:
        launch.compare(ours, theirs, ("on the reference backend", label), rtol, atol)
    except AssertionError as error:
        if modes.effective().exact_mma or not launch.multiplies_fp8():
            raise
        raise AssertionError(f"{error}\n{_FP8_HINT}") from None


def assert_order_independent(
    kernel: TileKernel,
    grid: Any,
    /,
    *args: Any,
    orders: int = 4,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Asserts that the blocks write the same in lockstep, backwards, and in shuffled orders."""
    __tracebackhide__ = True
    if type(orders) is not int or orders < 1:
        raise ArgumentError(f"`orders` is {orders!r}. Pass a positive int.")
    launch = _Launch(kernel, grid, args, kwargs)
    with modes.schedule(None):
        usual = launch.run("reference")
        for seed in range(orders):
            with modes.schedule(seed):
                other = launch.run("reference")
            labels = "in the default order", f"under tilekit.schedule({seed})"
            launch.compare(usual, other, labels, rtol, atol)
