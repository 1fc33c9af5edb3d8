"""Warms many specializations at once, from calls or from a manifest."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from .. import backends
from ..arrays import NOWHERE
from ..core.backend import Backend
from ..core.keys import CacheKey
from ..core.specialization import Specialization
from ..errors import ArgumentError, TilekitError
from ..launcher import Launcher, kernel_name
from ..tuning import choices
from ..tuning.functions import TunedFunction
from ..warmup import report
from ..warmup.demand import Demand
from ..warmup.report import Job, WarmupReport
from ..warmup.screening import impatient
from . import manifest


def warmup_many(calls: Iterable[Sequence[Any]], *, workers: int | None = None) -> WarmupReport:
    """Warms each `(kernel[grid], args)` or `(kernel[grid], args, kwargs)`, in parallel.

    An autotuned function may take the place of `kernel[grid]`.
    """
    jobs: list[Job] = []
    for position, call in enumerate(calls):
        is_call = isinstance(call, Sequence) and len(call) in (2, 3)
        if not (is_call and isinstance(call[0], Launcher | TunedFunction)):
            raise ArgumentError(f"`calls[{position}]` is {call!r}. Pass (kernel[grid], args).")
        own, args, kwargs = call[0], call[1], call[2] if len(call) == 3 else {}
        if isinstance(own, Launcher):
            jobs.append((kernel_name(own), partial(own.warmup, *args, **kwargs)))
        else:
            jobs.append((own.__name__, partial(_first_key, own, args, kwargs)))
    return report.run(jobs, workers)


def _first_key(function: TunedFunction, args: Any, kwargs: Any) -> Any:
    return next((result.key for result in function.warmup(*args, **kwargs).results), None)


def warmup_manifest(path: str | os.PathLike[str], *, workers: int | None = None) -> WarmupReport:
    """Warms every entry of a manifest. It imports the modules that the manifest names."""
    entries, chosen = manifest.read(path), backends.resolve_for_warmup(NOWHERE)
    jobs: list[Job] = []
    demand = Demand()
    # Names are resolved in this thread: it may hold the import lock of a kernel's module.
    for entry in entries:
        try:
            if "operation" in entry:
                for call in manifest.calls(entry):
                    demand.add_operation(*call, chosen)
            elif "choice" in entry:
                choices.remember(*manifest.chosen([entry])[0])
            else:
                warm = partial(_warm, chosen)
                job = partial(build_entry, warm, entry, manifest.candidates(entry))
                jobs.append((manifest.title(entry), job))
        except TilekitError as error:
            jobs.append(report.failing(manifest.title(entry), error))
    return report.run(jobs + demand.jobs(), workers)


def _warm(chosen: Iterable[Backend], specialization: Specialization) -> CacheKey:
    for backend in chosen:
        backend.warm(specialization)
    return specialization.key


def build_entry(
    build: Callable[[Specialization], CacheKey],
    entry: manifest.Entry,
    candidates: Sequence[Specialization],
) -> CacheKey | None:
    """A key was saved for one of a factory's kernels, and need not suit the others.

    None for a configuration that does not compile, which tuning would pass over too.
    """
    built, errors = [], []
    for own in candidates:
        if entry.get("optional") and own.key not in own.family.ready:
            own.family.optional.add(own.key)
        try:
            with impatient() if entry.get("optional") else nullcontext():
                built.append(build(own))
        except Exception as error:
            errors.append(error)
    if not (built or entry.get("optional")):
        raise errors[0]
    return built[0] if built else None
