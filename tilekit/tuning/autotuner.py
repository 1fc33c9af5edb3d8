"""`autotune`: a kernel that picks its own configuration."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .. import backends, driver
from ..arrays import NOWHERE, is_tracing, untraced
from ..backends.cuda import streams
from ..backends.cuda.backend import CudaBackend
from ..backends.cuda.cubins import Cubin
from ..backends.cuda.shortcuts import MISSES
from ..compiler import tileiras
from ..core import freezing, modes
from ..core.arguments import Arguments
from ..core.backend import Backend
from ..core.identity import under_its_name
from ..core.keys import CacheKey
from ..core.parameters import names_in
from ..errors import ArgumentError, CompilerError, GpuError, RecompileError
from ..kernel import TileKernel, split_stream
from ..launcher import LateLauncher, Resolved
from . import choices
from .choices import Choice
from .configs import Config
from .space import Key, Question, Space, Values, Variant, bucket
from .stand_ins import StandIns
from .tolerance import Tolerance
from .trials import TuningReport

_MOST_GUESSES = 4096
_MOST_KEPT_CUBINS = 512


def autotune(
    configs: Iterable[Mapping[str, Any]],
    *,
    key: Key = None,
    filter: Callable[[Values], Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Collection[str] = (),
) -> Callable[[TileKernel], "Autotuner"]:
    """Decorates a tile_kernel. Callers leave out the parameters that the configurations set.

    `filter` takes the arguments and a configuration, by name, and says whether it suits them.
    `key` names the arguments whose sizes decide the choice, or is a function of the arguments.
    The results of the configurations must agree, within `rtol` and `atol`, except in `ignore`.
    """
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError(f"`configs` is {configs!r}. Pass a list of one or more tilekit.Config.")
    if filter is not None and not callable(filter):
        raise ArgumentError(f"`filter` is {filter!r}. Pass a function of the arguments by name.")
    tolerance = Tolerance(rtol, atol, names_in("ignore", ignore)).checked()
    key = key if key is None or callable(key) else names_in("key", key)

    def decorate(kernel: TileKernel) -> Autotuner:
        if not isinstance(kernel, TileKernel) or isinstance(kernel, Autotuner):
            raise ArgumentError(
                f"autotune takes a tile_kernel, not {kernel!r}. Put @tile_kernel below it, once."
            )
        if unknown := set(tolerance.ignored) - set(kernel._family.parameters.names):
            raise ArgumentError(f"`ignore` names {sorted(unknown)}. Name the kernel's parameters.")
        return Autotuner(kernel, [Config(**config) for config in listed], key, filter, tolerance)

    return decorate


class _Guess(NamedTuple):
    variant: Variant
    only_frozen: bool


class Autotuner(TileKernel):
    def __init__(
        self,
        kernel: TileKernel,
        configs: list[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
        tolerance: Tolerance,
    ) -> None:
        super().__init__(kernel._family, kernel._options)
        self.configs, self._space, self._tolerance = (
            configs,
            Space(kernel, configs, key, filter),
            tolerance,
        )
        self._guesses: dict[Any, list[_Guess]] = {}
        """By a glance at the arguments: the variants whose warm paths may know them."""
        self._settled: dict[tuple[Question, int], Variant] = {}
        """By question and device."""
        self._generation = choices.generation[0]
        self._stand_ins = StandIns(self._family, self._space.binder.kernel)
        self._compiled: dict[tuple[CacheKey, str], Cubin] = {}

    def __getitem__(self, config: Any) -> Any:
        if is_tracing():
            return untraced(self.__getitem__)(config)
        return TunedLauncher(self, *split_stream(config))

    def with_config(self, config: Mapping[str, Any]) -> "Autotuner":
        """This kernel with one configuration, which it never tunes."""
        return autotune([config])(self._with_options(self._options))

    def replace_hints(self, **options: Any) -> "Autotuner":
        return Autotuner(super().replace_hints(**options), *self._settings())

    def __reduce__(self) -> Any:
        if under_its_name(self._family.function) is self:
            return self._family.function.__qualname__
        return Autotuner, (self._with_options(self._options), *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        return self.configs, self._space.key, self._space.filter, self._tolerance

    def _forget_if_stale(self) -> None:
        if self._generation != choices.generation[0] or len(self._guesses) > _MOST_GUESSES:
            self._guesses, self._settled, self._generation = {}, {}, choices.generation[0]

    def _glance(self, values: Values) -> Any:
        """All of the tuning key that a warm path would not check."""
        sizes = [
            bucket(value) if type(value) is int else getattr(value, "shape", None)
            for value in values.values()
        ]
        key = self._space.key
        return (*sizes, repr(key(values))) if callable(key) else tuple(sizes)


class TunedLauncher(LateLauncher):
    _kernel: Autotuner

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        tuner, space = self._kernel, self._kernel._space
        if kwargs or len(args) != space.binder.arity:
            values = space.values(args, kwargs)
        else:
            values = dict(zip(space.binder.names, args, strict=False))
        if modes.current.get() is modes.DEFAULT and tuner._generation == choices.generation[0]:
            for variant, only_frozen in tuner._guesses.get(tuner._glance(values), ()):
                both = values | variant.values
                if (only_frozen and not freezing.blocks) or (
                    space.filter and not space.filter(both)
                ):
                    continue
                launcher = self._plain(variant.kernel, both)
                try:
                    passed = tuple([both[name] for name in tuner._family.parameters.names])
                    if launcher._shortcuts and launcher._shortcuts.launch(
                        launcher._grid, self._stream, passed
                    ):
                        return None
                except MISSES:
                    pass
        return super().__call__(*args, **kwargs)

    def config(self, /, *args: Any, **kwargs: Any) -> Config:
        """The configuration that these arguments get if nothing is tuned now."""
        return self._choose(self._kernel._space.values(args, kwargs), may_tune=False)[0].config

    def tune(self, /, *args: Any, **kwargs: Any) -> TuningReport:
        """Tunes for these arguments, whatever was chosen before, and leaves them as they are."""
        space = self._kernel._space
        arguments = space.describe(values := space.values(args, kwargs))
        arguments.require_storage()
        backend, variants = backends.resolve(arguments.device, self._stream), space.suitable(values)
        if not isinstance(backend, CudaBackend) or not backend.multiprocessors():
            raise GpuError(
                "Tuning needs the GPU that the kernel will run on. Pass arrays on it, or tune under"
                ' tilekit.backend("cuda").'
            )
        if freezing.blocks or self._is_capturing(backend, arguments):
            raise RecompileError(
                "Nothing is tuned while frozen, or under graph capture. Tune first."
            )
        return self._search(backend, space.question(values, arguments, variants), variants, values)[
            1
        ]

    def _resolve(self, args: tuple[Any, ...], kwargs: Values, to_run: bool = False) -> Resolved:
        return self._choose(self._kernel._space.values(args, kwargs), may_tune=to_run)[1]

    def _with(self, variant: Variant, values: Values) -> Resolved:
        both = values | variant.values
        return self._plain(variant.kernel, both), *self._kernel._space.call(both)

    def _choose(self, values: Values, may_tune: bool) -> tuple[Variant, Resolved]:
        space, stand_ins = self._kernel._space, self._kernel._stand_ins
        arguments, variants = space.describe(values), space.suitable(values)
        backend = backends.resolve_for_warmup(arguments.device, self._stream)[-1]

        def may_compile() -> bool:
            is_on_gpu = isinstance(backend, CudaBackend) and backend.multiprocessors()
            is_captured = is_on_gpu and self._is_capturing(backend, arguments)
            return may_tune and not (freezing.blocks or is_captured)

        while True:
            variant = self._choose_among(variants, values, arguments, backend, may_tune)
            call = self._with(variant, values)
            if len(variants) == 1 or stand_ins.suits(
                variant, call, arguments, backend, may_compile
            ):
                return variant, call
            # It was chosen for another call with this tuning key. Go on as if it were filtered out.
            variants = [other for other in variants if other is not variant]

    def _choose_among(
        self,
        variants: list[Variant],
        values: Values,
        arguments: Arguments,
        backend: Backend,
        may_tune: bool,
    ) -> Variant:
        tuner, space = self._kernel, self._kernel._space
        question = space.question(values, arguments, variants)
        if not isinstance(backend, CudaBackend) or not backend.multiprocessors():
            stored = [variant for _, variant in self._stored(question, variants, backend)]
            resolve = partial(self._with, values=values)
            if freezing.blocks:
                return tuner._stand_ins.warm(stored, variants, resolve, backend)
            return stored[0] if stored else tuner._stand_ins.first_valid(variants, resolve, backend)
        tuner._forget_if_stale()
        if not (variant := tuner._settled.get((question, backend.device))):
            may_tune = may_tune and self._can_tune(backend, arguments, values, variants[0])
            with choices.tuning if may_tune else contextlib.nullcontext():
                variant, is_settled = self._decide(backend, question, variants, values, may_tune)
            tuner._forget_if_stale()
            if is_settled:
                tuner._settled[question, backend.device] = variant
        guess = _Guess(variant, only_frozen=(question, backend.device) not in tuner._settled)
        if freezing.blocks or not guess.only_frozen:
            guesses = tuner._guesses.setdefault(tuner._glance(values), [])
            guesses += [guess] * (guess not in guesses)
        return variant

    def _stored(
        self, question: Question, variants: list[Variant], backend: Backend
    ) -> list[tuple[str, Variant]]:
        """Each GPU of the backend's architecture that has a choice, with that choice."""
        by_label = {variant.label: variant for variant in variants}
        return [
            (choice.gpu, by_label[choice.config])
            for choice in choices.lookup(question, self._kernel._space.source)
            if choice.config in by_label
            and backend.target.architecture in (None, choice.architecture)
        ]

    def _decide(
        self,
        backend: CudaBackend,
        question: Question,
        variants: list[Variant],
        values: Values,
        may_tune: bool,
    ) -> tuple[Variant, bool]:
        """The variant, and whether it is more than a stand-in until tuning is possible."""
        stored, gpu = self._stored(question, variants, backend), driver.device(backend.device).name
        own = (
            variants if len(variants) == 1 else [variant for name, variant in stored if name == gpu]
        )
        has_compiler = _has_compiler()
        if own and has_compiler and not freezing.blocks:
            return own[0], True
        if may_tune:
            return self._search(backend, question, variants, values)[0], True
        preferred = [*own, *(variant for _, variant in stored)]
        resolve = partial(self._with, values=values)
        variant = self._kernel._stand_ins.warm(preferred, variants, resolve, backend)
        return variant, variant in own or not has_compiler

    def _is_capturing(self, backend: Any, arguments: Arguments) -> bool:
        with driver.on_device(backend.device):
            return driver.is_capturing(
                streams.choose(self._stream, arguments.views, backend.device)
            )

    def _can_tune(
        self, backend: CudaBackend, arguments: Arguments, values: Values, first: Variant
    ) -> bool:
        return not (
            freezing.blocks
            or any(view.device == NOWHERE for view in arguments.views)
            or self._is_capturing(backend, arguments)
            or not _has_compiler()
            or 0 in self._with(first, values)[0]._grid
        )

    def _search(
        self, backend: CudaBackend, question: Question, variants: list[Variant], values: Values
    ) -> tuple[Variant, TuningReport]:
        from .search import Search  # a server whose choices are stored never needs it

        tuner = self._kernel
        if len(tuner._compiled) > _MOST_KEPT_CUBINS:
            tuner._compiled.clear()
        search = Search(tuner._family, backend, self._stream, tuner._tolerance, tuner._compiled)
        variant, report = search.run(question, variants, lambda v: self._with(v, values))
        choices.keep(
            question, tuner._space.source, Choice(report.gpu, backend.architecture, variant.label)
        )
        return variant, report


def _has_compiler() -> bool:
    try:
        return bool(tileiras.locate())
    except CompilerError:
        return False
