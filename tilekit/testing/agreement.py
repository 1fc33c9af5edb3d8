"""Runs one launch in two ways, on copies, and compares what each wrote."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np

from tilekit_reference.interpreter.memory.space import Buffer
from tilekit_reference.interpreter.tracing import AccessRecorder
from tilekit_reference.ir import Op

from ..arrays import HOST, View
from ..backends.cuda import staging
from ..backends.cuda.status import gpu_status
from ..core import modes
from ..errors import ArgumentError
from ..kernel import TileKernel
from . import recordings
from .values import is_float

Results = dict[str, np.ndarray]

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_FP8_TOLERANCE = 0.25


class _Launch:
    def __init__(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not isinstance(kernel, TileKernel):
            raise ArgumentError(f"`kernel` is {kernel!r}. Pass what tile_kernel returns.")
        self.launcher = kernel[grid]
        self.arguments = self.launcher._arguments(args, kwargs)
        self.arguments.require_storage()
        if self.arguments.device >= 0:
            self.arguments = self.arguments.moved(staging.download(self.arguments.views), HOST)

    def run(self, backend: str) -> Results:
        views = self.arguments.views
        copies: dict[View, View] = staging.mirror(
            views, HOST, staging.allocate_on_host, ctypes.memmove
        )
        with modes.changed(backend=backend):
            self.launcher._launch(self.arguments.moved(copies, HOST))
        return {view.name: copies[view].on_host() for view in views}

    def writer(self, name: str, index: tuple[int, ...]) -> str:
        """Runs the launch again, to see which block and line wrote an element."""
        found = ["no block wrote it on the reference backend"]

        def record(op: Op, buffer: Buffer, offsets: np.ndarray, blocks: np.ndarray) -> None:
            if buffer.name == name:
                for block in blocks[offsets == np.dot(index, buffer.strides)][-1:]:
                    found.append(f"written by block {recorder.launch.block(block)}:\n{op.location}")

        recorder = AccessRecorder(record, loads=False)
        with modes.observing(lambda: recorder):
            self.run("reference")
        return found[-1]

    def compare(
        self,
        ours: Results,
        theirs: Results,
        labels: Sequence[str],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        for name, other in theirs.items():
            excess = _excess(ours[name], other, rtol, atol)
            if excess.any():
                index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
                raise AssertionError(
                    f"Kernel {self.arguments.key.kernel}: {np.count_nonzero(excess)} of"
                    f" {excess.size} elements of `{name}` differ. The worst is element {index}:"
                    f" {ours[name][index]} {labels[0]}, {other[index]} {labels[1]};"
                    f" {self.writer(name, index)}"
                )


def _excess(a: np.ndarray, b: np.ndarray, rtol: float | None, atol: float | None) -> np.ndarray:
    """How far each pair of elements is beyond the tolerance."""
    default = _TOLERANCES.get(a.dtype.name, _FP8_TOLERANCE) if is_float(a.dtype) else 0
    with np.errstate(all="ignore"):
        x, y = a.astype(np.float64), b.astype(np.float64)
        same = (x == y) | (np.isnan(x) & np.isnan(y)) if is_float(a.dtype) else a == b
        # Rounding errors of a sum scale with its terms, not with a result that cancels.
        typical = np.median(np.abs(x[np.isfinite(x)])) if default and np.isfinite(x).any() else 0
        allowed = (default if rtol is None else rtol) * np.abs(x)
        allowed = allowed + (default * typical if atol is None else atol)
        error = np.maximum(np.abs(x - y), not is_float(a.dtype))
        excess = np.where(np.isfinite(error), np.maximum(error - allowed, 0), np.inf)
    return np.where(same, 0, excess)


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
    launch.compare(ours, theirs, ("on the reference backend", label), rtol, atol)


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
