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
from ..kernel import TileKernel, kernel_of
from ..launcher import describe
from ..tuning.tolerance import Tolerance
from . import recordings
from .replay import Replay, Results

_FP8_HINT = (
    "This kernel has an FP8 mma, which Hopper adds up in fewer bits than float32. To compare with"
    ' that arithmetic, call this under `with tilekit.exact_mma("sm_90"):`.'
)


class _Check(Replay):
    def __init__(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        kernel_of(kernel)
        super().__init__(describe(kernel[grid], args, kwargs))

    def multiplies_fp8(self) -> bool:
        function = decode(self.launch.specialization.export())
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
    check = _Check(kernel, grid, args, kwargs)
    ours, arguments = check.run("reference"), check.launch.arguments
    identity = recordings.identity(check.launch.grid, arguments) if recording else ""
    before = {view.name: view.on_host() for view in arguments.views}
    if gpu := gpu_status():
        theirs, label = check.run("cuda"), "on the GPU"
        if recording:
            recordings.save(Path(recording), identity, before, theirs)
    elif recording and Path(recording).exists():
        theirs, label = recordings.load(Path(recording), identity, before), "in the recording"
    else:
        raise SkipTest(f"The backends were not compared, and there is no recording. {gpu.reason}")
    try:
        check.compare(ours, theirs, ("on the reference backend", label), rtol, atol)
    except AssertionError as error:
        if modes.effective().exact_mma or not check.multiplies_fp8():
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
    check = _Check(kernel, grid, args, kwargs)
    with modes.schedule(None):
        usual = check.run("reference")
        for seed in range(orders):
            with modes.schedule(seed):
                other = check.run("reference")
            labels = "in the default order", f"under tilekit.schedule({seed})"
            check.compare(usual, other, labels, rtol, atol)
