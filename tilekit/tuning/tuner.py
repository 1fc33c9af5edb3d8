"""Decides which configuration each call of an autotuned kernel gets, and when to search."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

from .. import backends, symbolic
from ..arrays import NOWHERE, Stream
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin
from ..compiler import tileiras
from ..core import freezing
from ..core.backend import Backend, Launch
from ..core.keys import CacheKey
from ..core.specialization import Family, installed
from ..errors import CompilerError, GpuError, RecompileError
from ..launching import Launchable, Passed
from . import choices
from .calls import TunedCall
from .choices import Choice
from .fallbacks import Fallbacks
from .space import Space, TuningKey, Variant
from .tolerance import Tolerance
from .trials import TuningReport

_MOST_KEPT_CUBINS = 512
overrides: list[Callable[["Tuner", TunedCall], Launch]] = []
"""The last decides in place of every tuner, in every thread, while a test tries configurations."""


class Tuner(Launchable):
    def __init__(self, space: Space, tolerance: Tolerance) -> None:
        super().__init__(space.family, space.binder)
        self.space, self.tolerance = space, tolerance
        self._settled: dict[tuple[TuningKey, int], Variant] = {}
        """By tuning key and device: the choices that no later search will replace."""
        self._generation = choices.generation[0]
        self._fallbacks = Fallbacks(space.family)
        self._compiled: dict[tuple[CacheKey, str], Cubin] = {}

    def describe(
        self, grid: Any, stream: Stream | None, passed: Passed, to_run: bool = False
    ) -> Launch:
        call = TunedCall(self.space, passed, grid, stream)
        if overrides:
            return overrides[-1](self, call)
        variant = self.choose(call, may_tune=to_run)
        if symbolic.is_recording() and not self.space.accepts(variant, call.values):
            raise symbolic.UntraceableError("The filter has changed its mind.")
        return call.launch_with(variant)

    @cached_property
    def trials(self) -> Family:
        """For tests of every configuration. Only winners belong in a manifest."""
        return Family(self.family.function, self.family.parameters, listed=False)

    def tune(self, call: TunedCall) -> TuningReport:
        call.arguments.require_storage()
        variants = call.suitable()
        if not (gpu := _at_hand(backends.resolve(call.arguments.device, call.stream))):
            raise GpuError(
                "Tuning needs the GPU that the kernel will run on. Pass arrays on it, or tune under"
                ' tilekit.backend("cuda").'
            )
        if freezing.blocks or call.is_captured(gpu.device):
            raise RecompileError(
                "Nothing is tuned while frozen, or under graph capture. Tune first."
            )
        key = self.space.tuning_key(call.values, call.arguments, variants)
        return self._search(call, key, variants, gpu)[1]

    def choose(self, call: TunedCall, may_tune: bool) -> Variant:
        backend = backends.resolve_for_warmup(call.arguments.device, call.stream)[-1]
        suitable = variants = call.suitable()
        gpu = _at_hand(backend)

        def may_compile() -> bool:
            return may_tune and not (freezing.blocks or (gpu and call.is_captured(gpu.device)))

        while variants:
            key = self.space.tuning_key(call.values, call.arguments, variants)
            if gpu:
                variant = self._choose_on_gpu(call, key, variants, gpu, may_tune)
            else:
                variant = self._choose_without_gpu(call, key, variants, backend)
            if len(suitable) == 1 or self._fallbacks.suits(variant, call, backend, may_compile):
                return variant
            # It was chosen for another call with this tuning key. Go on as if it were filtered out.
            variants = [other for other in variants if other is not variant]
        return self._fallbacks.first_valid(suitable, call, backend)

    def _choose_without_gpu(
        self, call: TunedCall, key: TuningKey, variants: list[Variant], backend: Backend
    ) -> Variant:
        stored = [variant for _, variant in self._stored(key, variants, backend)]
        if freezing.blocks:
            return self._fallbacks.warm(stored, variants, call, backend)
        return stored[0] if stored else self._fallbacks.first_valid(variants, call, backend)

    def _choose_on_gpu(
        self,
        call: TunedCall,
        key: TuningKey,
        variants: list[Variant],
        gpu: CudaBackend,
        may_tune: bool,
    ) -> Variant:
        self._forget_if_stale()
        symbolic.watch(choices.generation)
        if variant := self._settled.get((key, gpu.device)):
            return variant
        if symbolic.is_recording() and not freezing.is_frozen():
            raise symbolic.UntraceableError("A later call may tune.")
        symbolic.watch(installed)  # while frozen, the choice depends on what is warm
        may_tune = may_tune and _can_tune(call, variants[0], gpu)
        with choices.tuning if may_tune else contextlib.nullcontext():
            stored, has_compiler = self._stored(key, variants, gpu), _has_compiler()
            own = [variant for name, variant in stored if name == gpu.gpu_name()]
            own = variants if len(variants) == 1 else own
            if own and has_compiler and not freezing.blocks:
                variant = own[0]
            elif may_tune:
                variant = self._search(call, key, variants, gpu)[0]
            else:
                preferred = [*own, *(variant for _, variant in stored)]
                variant = self._fallbacks.warm(preferred, variants, call, gpu)
        self._forget_if_stale()
        if may_tune or variant in own or not has_compiler:
            self._settled[key, gpu.device] = variant
        return variant

    def _forget_if_stale(self) -> None:
        if self._generation != choices.generation[0]:
            self._settled, self._generation = {}, choices.generation[0]

    def _stored(
        self, key: TuningKey, variants: list[Variant], backend: Backend
    ) -> list[tuple[str, Variant]]:
        """Each GPU of the backend's architecture that has a choice, with that choice."""
        by_label = {variant.label: variant for variant in variants}
        return [
            (choice.gpu, by_label[choice.config])
            for choice in choices.lookup(key, self.space.source)
            if choice.config in by_label
            and backend.target.architecture in (None, choice.architecture)
        ]

    def _search(
        self, call: TunedCall, key: TuningKey, variants: list[Variant], gpu: CudaBackend
    ) -> tuple[Variant, TuningReport]:
        from .search import Search  # a server whose choices are stored never needs it

        if len(self._compiled) > _MOST_KEPT_CUBINS:
            self._compiled.clear()
        variant, report = Search(call, gpu, self.tolerance, self._compiled).run(key, variants)
        choices.keep(key, self.space.source, Choice(report.gpu, gpu.architecture, variant.label))
        return variant, report


def _at_hand(backend: Backend) -> CudaBackend | None:
    """The backend, if it is that of a GPU in this machine."""
    return backend if isinstance(backend, CudaBackend) and backend.multiprocessors() else None


def _can_tune(call: TunedCall, first: Variant, gpu: CudaBackend) -> bool:
    return not (
        freezing.blocks
        or any(view.device == NOWHERE for view in call.arguments.views)
        or call.is_captured(gpu.device)
        or not _has_compiler()
        or 0 in call.grid_with(first)
    )


def _has_compiler() -> bool:
    try:
        return bool(tileiras.locate())
    except CompilerError:
        return False
