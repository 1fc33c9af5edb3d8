"""Runs a launch again, on copies, and says where two of its results differ."""

from collections.abc import Sequence

import numpy as np

from tilekit_reference.interpreter.memory.space import Buffer
from tilekit_reference.interpreter.tracing import AccessRecorder
from tilekit_reference.ir import Op

from .. import launching
from ..arrays import HOST, View
from ..backends.cuda import staging
from ..core import modes
from ..core.backend import Launch

Results = dict[str, np.ndarray]


def results(copies: dict[View, View]) -> Results:
    return {view.name: copy.on_host() for view, copy in copies.items()}


class Replay:
    def __init__(self, launch: Launch) -> None:
        """It copies the arrays now, after the work that is pending on the launch's stream."""
        launch.arguments.require_storage()
        self.launch = launch.moved(staging.host_copies(launch.arguments.views, launch.stream), HOST)

    def run(self, backend: str) -> Results:
        copies = staging.host_copies(self.launch.arguments.views)
        with modes.changed(backend=backend):
            launching.execute(self.launch.moved(copies, HOST))
        return results(copies)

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
        kernel = self.launch.arguments.key.kernel
        return (
            f"Kernel {kernel}: {np.count_nonzero(excess)} of {excess.size}"
            f" elements of `{name}` differ. The worst is element {index}: {ours[index]}"
            f" {labels[0]}, {theirs[index]} {labels[1]}; {self.writer(name, index)}"
        )
