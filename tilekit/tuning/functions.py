"""An autotuned function: its public class, and what is behind its calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from .. import launching, symbolic
from ..arrays import NOWHERE, is_tracing, untraced
from ..core import freezing, modes
from ..core.backend import Backend
from ..core.identity import under_its_name
from ..core.specialization import installed
from ..errors import ArgumentError
from ..launching import Passed
from . import choices, rehearsal, tuner
from .configs import Config, checked_configs
from .fallbacks import REFUSALS
from .function_calls import FunctionCall, FunctionSpace, arrays_in
from .journal import Journal
from .space import Key, TuningKey, Values, Variant
from .tolerance import Tolerance
from .trials import TuningReport

if TYPE_CHECKING:
    from ..inspection import Report
    from ..warmup.report import WarmupReport


class FunctionTuner(tuner.Tuner):
    space: FunctionSpace

    def __init__(self, space: FunctionSpace, tolerance: Tolerance) -> None:
        super().__init__(space, tolerance)
        self.path = symbolic.WarmPath(self._run, self._record)
        self._served: dict[tuple[Any, ...], Variant] = {}
        """By `_situation`: what has run, and will run again."""

    def call(self, passed: Passed) -> FunctionCall:
        return FunctionCall(self.space, passed)

    def _run(self, passed: Passed) -> tuple[Any, bool]:
        if dry := modes.current.get().dry:
            return dry.function(self, passed), False
        call = self.call(passed)
        if tuner.overrides:
            return call.run(tuner.overrides[-1].variant_for(call)), False
        variants, backend = call.suitable(), tuner.backends_of(call)[-1]
        key, gpu = call.tuning_key(variants), tuner.at_hand(backend)
        if variant := self._served.get(_situation(key, backend)):
            return call.run(variant), modes.are_default()
        if gpu or freezing.blocks or len(variants) == 1:
            result = call.run(variant := self.choose(call, variants, may_tune=True))
        else:
            variant, result = self._run_first_valid(call, self.stored(key, variants, backend))
        if gpu and not (freezing.blocks or self.settled(key, gpu)):
            return result, False  # a later call may tune
        self._served = {
            own: v for own, v in self._served.items() if own[0] == choices.generation[0]
        }
        self._served[_situation(key, backend)] = variant
        return result, modes.are_default()

    def _record(self, passed: Passed) -> Any:
        launching.require_default_modes()
        symbolic.assume(False, "{}", tuner.overrides)
        call = self.call(passed)
        key = call.tuning_key(call.suitable())
        variant = self._served[_situation(key, tuner.backends_of(call)[-1])]
        call.require_accepted(variant)
        return symbolic.run(self.space.invoke, variant.values, passed, example=True)

    def _run_first_valid(self, call: FunctionCall, stored: list[Variant]) -> tuple[Variant, Any]:
        """Only a run shows whether cuTile takes a configuration. One that it refuses is undone."""
        from ..warmup.screening import no_configuration_works

        journal, errors = Journal(arrays_in(call.values)), []
        for variant in (order := list(dict.fromkeys((*stored, *call.suitable())))):
            try:
                with journal.watching(fill=None), journal.watching_launches():
                    return variant, call.run(variant)
            except REFUSALS as error:
                journal.undo()
                errors.append(error)
        raise no_configuration_works(self.space.binder.kernel, order[0].config, errors[0])

    def collect(self, collector: Any, passed: Passed) -> Any:
        """The call inside `warming`. Returns what its first configuration returns."""
        call = self.call(passed)
        variants, chosen = call.suitable(), tuner.backends_of(call)
        if self.is_decided(key := call.tuning_key(variants), variants, chosen[-1]):
            variants = self.stored(key, variants, chosen[-1], is_own=True)[:1] or variants
        is_real = not call.views or any(view.device != NOWHERE for view in call.views)
        own = collector.apart() if variants[1:] else collector
        results, errors, name = list[Any](), [], self.space.binder.kernel
        undone = rehearsal.undone(arrays_in(call.values), budget=0) if is_real else None
        with undone or contextlib.nullcontext(), modes.dry_run(own):
            for variant in variants:
                failure = None
                try:
                    result = call.run(variant)
                    results = results or [result]
                except Exception as error:
                    errors.append(failure := error)
                if own is not collector:
                    needs = failure or [need.specialization for need in own.needs]
                    collector.demand.enter((self, key), name, chosen, variant, needs)
                    own.needs.clear()
        if not results:
            raise errors[0]
        return results[0]


def _situation(key: TuningKey, backend: Backend) -> tuple[Any, ...]:
    """All that a call's configuration follows from. While frozen, that includes what is warm."""
    symbolic.watch(choices.generation)
    if is_frozen := freezing.is_frozen():
        symbolic.watch(installed)
    return choices.generation[0], key, backend, is_frozen and (installed[0],)


class TunedFunction:
    """What `autotune` returns for a function. Call it without the tuned parameters."""

    __name__: str

    def __init__(
        self,
        function: Callable[..., Any],
        configs: list[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
        tolerance: Tolerance,
    ) -> None:
        functools.update_wrapper(self, function)
        self.configs, self._settings = configs, (function, configs, key, filter, tolerance)
        self._tuner = FunctionTuner(FunctionSpace(function, configs, key, filter), tolerance)
        self._bind, self._path = self._tuner.space.binder, self._tuner.path
        # torch reads these to make an op of it.
        self.__signature__ = inspect.signature(function).replace(parameters=self._bind.passed)
        self.__globals__ = inspect.unwrap(function).__globals__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return untraced(self.__call__)(*args, **kwargs)
        bind = self._bind
        return self._path.call(bind(args, kwargs) if kwargs or len(args) != bind.arity else args)

    def config(self, /, *args: Any, **kwargs: Any) -> Config:
        """The configuration that these arguments get if nothing is tuned now."""
        return chosen_call(self, args, kwargs, may_tune=False)[1].config

    def tune(self, /, *args: Any, **kwargs: Any) -> TuningReport:
        """Tunes for these arguments, whatever was chosen before, and leaves them as they are."""
        return self._tuner.tune(self._tuner.call(self._bind(args, kwargs)))

    def warmup(self, /, *args: Any, **kwargs: Any) -> "WarmupReport":
        """A call inside `warming`. Given arrays on a GPU, it first tunes if there is no choice."""
        from ..warmup.report import WarmupReport
        from ..warmup.warming import warming

        if modes.current.get().dry:
            self(*args, **kwargs)
            return WarmupReport([])
        call = self._tuner.call(self._bind(args, kwargs))
        if tuner.can_tune(call, tuner.at_hand(tuner.backends_of(call)[-1])):
            self._tuner.choose(call, call.suitable(), may_tune=True)
        with warming() as report, rehearsal.without_autograd():
            self(*args, **kwargs)
        return report

    def inspect(self, /, *args: Any, **kwargs: Any) -> "list[Report]":
        """A report on each launch of the call, in the configuration that `config` gives."""
        from ..inspection import report
        from .repeater import each_launch

        call, variant = chosen_call(self, args, kwargs, may_tune=False)
        if any(view.device == NOWHERE for view in call.views):
            return report.Reports(map(report.inspect, call.launches(variant)))
        run = functools.partial(call.run, variant)
        return report.Reports(each_launch(report.inspect, run, arrays_in(call.values)))

    def with_config(self, config: Mapping[str, Any]) -> "TunedFunction":
        """This function with one configuration, which it never tunes."""
        return TunedFunction(self._settings[0], checked_configs([config]), None, None, Tolerance())

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __getitem__(self, grid: Any) -> NoReturn:
        raise ArgumentError(
            f"{self.__name__} is a plain function, and takes no grid. If it is a kernel: Put"
            " @tile_kernel below @autotune."
        )

    def __reduce__(self) -> Any:
        if under_its_name(function := self._settings[0]) is self:
            return function.__qualname__
        return TunedFunction, self._settings

    def __deepcopy__(self, memo: Any) -> "TunedFunction":
        return self

    def __repr__(self) -> str:
        return f"<autotuned function {self._tuner.space.name.partition(' ')[0]}>"


class _Method(functools.partial[Any]):
    """A tuned function of a class, with its instance."""

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.func, name)
        if name == "with_config":
            return lambda config: _Method(own(config), *self.args)
        return functools.partial(own, *self.args) if inspect.ismethod(own) else own


def unbound(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A method's function, and its arguments with the instance."""
    return (
        (function.func, (*function.args, *args)) if type(function) is _Method else (function, args)
    )


def tuner_of(function: TunedFunction) -> FunctionTuner:
    return function._tuner


def chosen_call(
    function: TunedFunction, args: tuple[Any, ...], kwargs: Values, may_tune: bool
) -> tuple[FunctionCall, Variant]:
    own = tuner_of(function)
    call = own.call(own.space.binder(args, kwargs))
    return call, own.choose(call, call.suitable(), may_tune)
