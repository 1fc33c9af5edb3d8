"""Runs a launch again, on copies, and says where two of its results differ."""

from collections.abc import Sequence

import numpy as np

from tilekit_reference.interpreter.memory.space import Buffer
from tilekit_reference.interpreter.tracing import AccessRecorder
from tilekit_reference.ir import Op

from ..arrays import HOST
from ..backends.cuda import staging
from ..core import modes
from ..core.arguments import Arguments
from ..kernel import Launcher
from .values import is_float

Results = dict[str, np.ndarray]

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_FP8_TOLERANCE = 0.25


class Replay:
    def __init__(self, launcher: Launcher, arguments: Arguments) -> None:
        """Arrays on a GPU are copied now, after the work that is pending on the launch's stream."""
        self.launcher, self.arguments = launcher, arguments
        if arguments.device >= 0:
            copies = staging.download(arguments.views, launcher._stream)
            self.arguments = arguments.moved(copies, HOST)

    def run(self, backend: str) -> Results:
        views = self.arguments.views
        copies = staging.host_copies(views)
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

    def difference(
        self,
        name: str,
        excess: np.ndarray,
        ours: np.ndarray,
        theirs: np.ndarray,
        labels: Sequence[str],
    ) -> str:
        index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        return (
            f"Kernel {self.arguments.key.kernel}: {np.count_nonzero(excess)} of {excess.size}"
            f" elements of `{name}` differ. The worst is element {index}: {ours[index]}"
            f" {labels[0]}, {theirs[index]} {labels[1]}; {self.writer(name, index)}"
        )


def beyond_tolerance(
    a: np.ndarray, b: np.ndarray, rtol: float | None = None, atol: float | None = None
) -> np.ndarray:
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
