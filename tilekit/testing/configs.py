"""Tests every configuration of an autotuned kernel, so that whichever a GPU picks is tested."""

import ctypes
from typing import Any

import cuda.tile as ct
import numpy as np

from tilekit_reference.errors import InvalidKernelError
from tilekit_reference.ir.bytecode import decode
from tilekit_reference.ir.effects import Effects

from .. import launching
from ..arrays import HOST, View, overlapping
from ..backends.cuda import staging
from ..core import convention, modes
from ..core.backend import Launch
from ..debug import sanitize
from ..errors import TilekitError
from ..kernel import split_stream
from ..tuning import comparison
from ..tuning.autotuner import Autotuner, tuner_of
from ..tuning.bench import POISON
from ..tuning.calls import TunedCall
from ..tuning.tolerance import OTHER_CONFIG, Tolerance
from ..tuning.trials import no_configuration_works


def assert_configs_agree(
    kernel: Autotuner,
    grid: Any,
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Runs each configuration on copies, sanitized, and asserts that all write the same.

    One that does not compile is passed over, as tuning passes over it.
    """
    __tracebackhide__ = True
    own, space = tuner_of(kernel).tolerance, tuner_of(kernel).space
    tolerance = Tolerance(
        own.rtol if rtol is None else rtol, own.atol if atol is None else atol, own.ignored
    ).checked()
    call = TunedCall(space, space.binder(args, kwargs), split_stream(grid)[0], None)
    family = tuner_of(kernel).trials
    runs, errors, written, read = [], [], set(), set()
    for variant in (variants := call.suitable()):
        launch = call.launch_with(variant)._replace(family=family)
        (arguments := launch.arguments).require_storage()
        try:
            with modes.changed(backend="reference"):
                launching.backend_of(launch).warm(launch.specialization)
        except (ct.TileError, InvalidKernelError) as error:
            errors.append(error)
            continue
        effects = Effects.of(decode(launch.specialization.export()))
        written |= {view.name for view in convention.outputs(arguments, effects.written)}
        read |= {view.name for view in convention.arrays_at(arguments, effects.read)}
        runs.append((variant.config, launch))
    if not runs:
        raise no_configuration_works(space.binder.kernel, variants[0], errors[0])
    first: dict[str, View] = {}
    for config, launch in runs:
        try:
            results = _run(launch, written - read, read)
        except TilekitError as error:
            error.add_note(f"This was under {config}.")
            raise
        first = first or results
        for name in sorted(written):
            if tolerance.covers(first[name]) and (
                where := _difference(first[name], results[name], tolerance)
            ):
                raise AssertionError(
                    f"Kernel {space.binder.kernel}: {config} differs from {runs[0][0]} in {where}."
                )


def _run(launch: Launch, only_written: set[str], read: set[str]) -> dict[str, View]:
    copies = staging.host_copies(launch.arguments.views)
    for group in overlapping(list(copies.values())):
        if not any(view.name in read for view in group):
            for view in (view for view in group if view.name in only_written):
                ctypes.memset(view.address, POISON, view.span)
    with modes.changed(backend="reference"), sanitize():
        launching.execute(launch.moved(copies, HOST))
    return {view.name: copy for view, copy in copies.items()}


def _difference(first: View, other: View, tolerance: Tolerance) -> str | None:
    if first is other or not first.span:
        return None
    with modes.changed(backend="reference"):
        comparison.compare(first, other, counts := np.zeros(comparison.BLOCKS, np.int32), tolerance)
    if not counts.any():
        return None
    a, b = first.on_host(), other.on_host()
    excess = tolerance._replace(atol=tolerance.atol or 0).excess(a, b, OTHER_CONFIG)
    index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    return (
        f"{counts.sum()} element(s) of `{first.name}`. The worst is element {index}: {b[index]}"
        f" against {a[index]}. An element that is never written reads as NaN or -1"
    )
