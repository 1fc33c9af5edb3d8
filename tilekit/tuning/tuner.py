"""Decides which configuration each call gets, and when to search."""

import contextlib
from typing import Any

from .. import backends, symbolic
from ..arrays import NOWHERE
from ..backends.cuda.backend import CudaBackend
from ..core import freezing
from ..core.arguments import require_storage
from ..core.backend import Backend, Backends
from ..core.specialization import installed
from ..errors import GpuError, RecompileError
from . import choices
from .calls import TunedCall
from .choices import Choice
from .fallbacks import Fallbacks, is_warm
from .space import Space, TuningKey, Variant
from .tolerance import Tolerance
from .trials import TuningReport

_MOST_KEPT_BUILDS = 512
overrides: list[Any] = []
"""The last decides in place of every tuner, in every thread, while a test tries configurations."""


class Tuner:
    def __init__(self, space: Space, tolerance: Tolerance) -> None:
        self.space, self.tolerance, self.fallbacks = space, tolerance, Fallbacks()
        self._settled: dict[tuple[TuningKey, int], Variant] = {}
        """By tuning key and device: the choices that no later search will replace."""
        self._generation = choices.generation[0]
        self._builds: dict[Any, Any] = {}

    def tune(self, call: TunedCall) -> TuningReport:
        require_storage(call.views)
        variants = call.suitable()
        if not (gpu := at_hand(backends.resolve(call.device, call.stream))):
            raise GpuError(
                "Tuning needs the GPU that the kernel will run on. Pass arrays on it, or tune under"
                ' tilekit.backend("cuda").'
            )
        if freezing.blocks or call.is_captured(gpu.device):
            raise RecompileError(
                "Nothing is tuned while frozen, or under graph capture. Tune first."
            )
        return self._search(call, call.tuning_key(variants), variants, gpu)[1]

    def choose(self, call: TunedCall, variants: list[Variant], may_tune: bool) -> Variant:
        key, backend = call.tuning_key(variants), backends_of(call)[-1]
        if gpu := at_hand(backend):
            return self._choose_on_gpu(call, key, variants, gpu, may_tune)
        stored = self.stored(key, variants, backend)
        if freezing.blocks:
            return self.fallbacks.warm(stored, variants, call, backend)
        return stored[0] if stored else self.fallbacks.first_valid(variants, call, backend)

    def settled(self, key: TuningKey, gpu: CudaBackend) -> Variant | None:
        if self._generation != choices.generation[0]:
            self._settled, self._generation = {}, choices.generation[0]
        symbolic.watch(choices.generation)
        return self._settled.get((key, gpu.device))

    def _choose_on_gpu(
        self,
        call: TunedCall,
        key: TuningKey,
        variants: list[Variant],
        gpu: CudaBackend,
        may_tune: bool,
    ) -> Variant:
        if variant := self.settled(key, gpu):
            return variant
        if symbolic.is_recording() and not freezing.is_frozen():
            raise symbolic.UntraceableError("A later call may tune.")
        symbolic.watch(installed)  # while frozen, the choice depends on what is warm
        may_tune = may_tune and can_tune(call, gpu) and not call.has_nothing_to_do(variants[0])
        with choices.tuning if may_tune else contextlib.nullcontext():
            own = variants if len(variants) == 1 else self.stored(key, variants, gpu, is_own=True)
            can_compile, field = gpu.target.can_compile, variants
            if may_tune and not can_compile:
                field = [variant for variant in variants if is_warm(variant, call, gpu)]
            if own and (len(variants) == 1 or (can_compile and not freezing.blocks)):
                variant = own[0]
            elif may_tune and len(field) > 1 and not any(variant in field for variant in own):
                variant = self._search(call, key, field, gpu)[0]
            else:
                preferred = [*own, *self.stored(key, variants, gpu)]
                variant = self.fallbacks.warm(preferred, variants, call, gpu)
        self.settled(key, gpu)  # a search makes the others stale
        if (may_tune and field) or variant in own:
            self._settled[key, gpu.device] = variant
        return variant

    def stored(
        self, key: TuningKey, variants: list[Variant], backend: Backend, is_own: bool = False
    ) -> list[Variant]:
        """The choices of each GPU of the backend's architecture, or of its own model alone."""
        by_label = {variant.label: variant for variant in variants}
        return [
            by_label[choice.config]
            for choice in choices.lookup(key, self.space.source)
            if choice.config in by_label
            and backend.target.architecture in (None, choice.architecture)
            and not (is_own and backend.gpu_name() not in (None, choice.gpu))
        ]

    def is_decided(self, key: TuningKey, variants: list[Variant], backend: Backend) -> bool:
        """Whether a warm-up need compile only one configuration."""
        symbolic.watch(choices.generation)
        return len(variants) == 1 or bool(self.stored(key, variants, backend, is_own=True))

    def _search(
        self, call: TunedCall, key: TuningKey, variants: list[Variant], gpu: CudaBackend
    ) -> tuple[Variant, TuningReport]:
        from .search import Search  # a server whose choices are stored never needs it

        if len(self._builds) > _MOST_KEPT_BUILDS:
            self._builds.clear()
        with choices.tuning:
            variant, report = Search(call, gpu, self.tolerance, self._builds).run(key, variants)
        choices.keep(key, self.space.source, Choice(report.gpu, gpu.architecture, variant.label))
        return variant, report


def backends_of(call: TunedCall) -> Backends:
    """The last is the one that a choice is made for."""
    return tuple(backends.resolve_for_warmup(call.device, call.stream))


def at_hand(backend: Backend) -> CudaBackend | None:
    """The backend, if it is that of a GPU in this machine."""
    return backend if isinstance(backend, CudaBackend) and backend.multiprocessors() else None


def can_tune(call: TunedCall, gpu: CudaBackend | None) -> bool:
    return not (
        gpu is None
        or freezing.blocks
        or any(view.device == NOWHERE for view in call.views)
        or call.is_captured(gpu.device)
    )
