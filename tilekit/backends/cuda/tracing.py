"""What the warm path does once its guards have passed: CudaBackend.launch, as a trace's effects."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import driver, symbolic
from ...arrays import mark_written
from ...core import convention
from ...core.arguments import ArrayList
from ...core.backend import Launch
from ...core.specialization import totals
from . import streams, tables
from .cubins import Cubin
from .packing import Packing, submit_on

# A launch rewrites its buffer, so each thread takes one from the pool while it launches.
_TAKE = "try: packed = {}.pop()\nexcept IndexError: packed = {}()"


def record(launches: Sequence[tuple[Launch, Cubin]], device: int) -> int:
    """The launches share one stream, which this returns."""
    views = [view for launch, _ in launches for view in launch.arguments.views]
    named = launches[0][0].stream
    stream = streams.choose(named, views, device)
    others = streams.pending(views, named, stream)
    hooked = [view for view in views if view.library.has_hooks]
    packing, uploaded, pool = Packing(device), [], list[Any]()

    def table_of(arrays: ArrayList) -> int:
        words = tables.words(arrays)
        uploaded.append(symbolic.run(tables.upload, device, stream, words, example=0))
        return uploaded[-1]

    if others or hooked:
        symbolic.run(_on_device, device, streams.acquire, hooked, stream, others)
    for launch, cubin in launches:
        packing.add(cubin, launch, stream, table_of)
    symbolic.effect(_TAKE, pool, packing.allocate)
    fill, values = packing.changes()
    symbolic.effect("{}(packed[0], 0, " + "{}, " * len(values) + ")", fill, *values)
    for number in range(1, len(launches) + 1):
        symbolic.effect(f"if packed[{number}](): {{}}({device}, packed[{number}])", submit_on)
    symbolic.effect("{}.append(packed)", pool)
    symbolic.effect(f"{{}}.hits += {len(launches)}", totals)
    for table in uploaded:
        symbolic.run(tables.free, device, stream, table)
    if others or hooked:
        symbolic.run(_on_device, device, streams.release, hooked, stream, others)
    written = (convention.outputs(launch.arguments, cubin.written) for launch, cubin in launches)
    mark_written([view for outputs in written for view in outputs])
    return stream


def _on_device(device: int, function: Callable[..., None], *args: Any) -> None:
    with driver.on_device(device), driver.outside_capture():
        function(*args)
