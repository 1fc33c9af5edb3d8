"""Tests every configuration of what is autotuned, so that whichever a GPU picks is tested."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from .. import launching
from ..arrays import HOST, View, overlapping
from ..backends.cuda import memory, staging
from ..core import convention, modes
from ..core.backend import Launch
from ..debug import sanitize
from ..errors import ArgumentError, TilekitError
from ..kernel import split_stream
from ..tuning import comparison, functions, kernels
from ..tuning.bench import POISON
from ..tuning.calls import TunedCall
from ..tuning.consensus import unlike_arrays
from ..tuning.fallbacks import REFUSALS
from ..tuning.function_calls import arrays_in
from ..tuning.journal import effects_of
from ..tuning.kernel_calls import KernelCall
from ..tuning.repeater import Repeater
from ..tuning.space import Values, Variant
from ..tuning.tolerance import OTHER_CONFIG, Tolerance
from ..warmup.screening import no_configuration_works
from .trial import surroundings

Runs = dict[Variant, Callable[[], list[View]]]
"""For each configuration that compiles, what runs it and gives its results."""


def assert_configs_agree(
    kernel: Any, /, *args: Any, rtol: float | None = None, atol: float | None = None, **kwargs: Any
) -> None:
    """Runs each configuration, sanitized, and asserts that all return and write the same.

    An autotuned kernel's grid comes before its arguments, and a function has none. The arguments
    stay as they are. A configuration that does not compile is passed over, as in tuning.
    """
    __tracebackhide__ = True
    kernel, args = functions.unbound(kernel, args)
    is_function = isinstance(kernel, functions.TunedFunction)
    tuner: Any = (functions if is_function else kernels).tuner_of(kernel)
    own = tuner.tolerance
    tolerance = Tolerance(
        own.rtol if rtol is None else rtol, own.atol if atol is None else atol, own.ignored
    ).checked()
    runs = (_runs_of_function if is_function else _runs_of_kernel)(tuner, args, kwargs, tolerance)
    first = None
    for variant, run in runs.items():
        with _checked(variant):
            results = run()
        if first is not None and (where := _difference(first, results, tolerance)):
            raise AssertionError(
                f"{'Function' if is_function else 'Kernel'} {tuner.space.binder.kernel}:"
                f" {variant.config} differs from {next(iter(runs)).config} in {where}."
            )
        first = results if first is None else first


@contextmanager
def _checked(variant: Variant) -> Iterator[None]:
    try:
        with modes.changed(backend="reference"), sanitize():
            yield
    except TilekitError as error:
        error.add_note(f"This was under {variant.config}.")
        raise


def _valid(call: TunedCall, attempt: Callable[[Variant], None]) -> list[Variant]:
    valid, errors = [], []
    for variant in (variants := call.suitable()):
        try:
            with _checked(variant):
                attempt(variant)
            valid.append(variant)
        except REFUSALS as error:
            errors.append(error)
    if not valid:
        raise no_configuration_works(call.space.binder.kernel, variants[0].config, errors[0])
    return valid


def _runs_of_function(
    tuner: functions.FunctionTuner, args: tuple[Any, ...], kwargs: Values, tolerance: Tolerance
) -> Runs:
    call = tuner.call(tuner.space.binder(args, kwargs))
    repeater: Repeater = Repeater(arrays_in(call.values), lambda launch: repeater.aside(launch))

    def run(variant: Variant) -> Any:
        with surroundings(call.device >= 0, None), sanitize():
            return call.run(variant)

    valid = _valid(call, lambda variant: repeater.learn(partial(run, variant)))
    return {own: partial(repeater.results, partial(run, own), tolerance) for own in valid}


def _runs_of_kernel(
    tuner: kernels.KernelTuner, args: tuple[Any, ...], kwargs: Values, tolerance: Tolerance
) -> Runs:
    if not args:
        raise ArgumentError("`grid` is missing. Pass it after the kernel.")
    call = KernelCall(tuner.space, tuner.binder(args[1:], kwargs), split_stream(args[0])[0], None)
    launches, written, read = {}, set[str](), set[str]()

    def compile(variant: Variant) -> None:
        launch = launches[variant] = call.launch_with(variant)._replace(family=tuner.trials)
        (arguments := launch.arguments).require_storage()
        launching.backend_of(launch).warm(launch.specialization)
        effects = effects_of(launch.specialization)
        written.update(view.name for view in convention.outputs(arguments, effects.written))
        read.update(view.name for view in convention.arrays_at(arguments, effects.read))

    def run(launch: Launch) -> list[View]:
        copies = staging.host_copies(launch.arguments.views)
        for group in overlapping(list(copies.values())):
            if not any(view.name in read for view in group):
                for view in (view for view in group if view.name in written):
                    memory.fill(view, POISON)
        launching.execute(launch.moved(copies, HOST))
        return [own for own in copies.values() if own.name in written and tolerance.covers(own)]

    return {variant: partial(run, launches[variant]) for variant in _valid(call, compile)}


def _difference(first: list[View], others: list[View], tolerance: Tolerance) -> str | None:
    if unlike := unlike_arrays(first, others):
        return unlike
    for pair in zip(first, others, strict=True):
        ours, theirs = (staging.host_copies([view])[view] for view in pair)
        if count := comparison.differences(ours, theirs, tolerance):
            a, b = ours.on_host(), theirs.on_host()
            excess = tolerance._replace(atol=tolerance.atol or 0).excess(a, b, OTHER_CONFIG)
            index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            return (
                f"{count} element(s) of `{ours.name}`. The worst is element {index}: {b[index]}"
                f" against {a[index]}. An element that is never written reads as NaN or -1"
            )
    return None
