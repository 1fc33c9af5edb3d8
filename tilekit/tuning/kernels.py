"""An autotuned kernel: its public classes, and what is behind its launches."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import cuda.tile as ct

from ..arrays import Stream
from ..core import freezing
from ..core.backend import LARGEST_GRID_SIDE, Backend, Launch, Need
from ..core.identity import under_its_name
from ..core.keys import CacheKey
from ..core.specialization import Family
from ..errors import ArgumentError, CompilerError, TilekitError
from ..kernel import TileKernel, kernel_of
from ..launcher import Launcher
from ..launching import Launchable, Passed
from . import tuner
from .configs import Config, checked_configs
from .fallbacks import REFUSALS, is_warm
from .kernel_calls import KernelCall, KernelSpace
from .space import Key, Values, Variant
from .tolerance import Tolerance
from .trials import TuningReport
from .tuner import Tuner


class KernelTuner(Launchable):
    def __init__(self, space: KernelSpace, tolerance: Tolerance) -> None:
        super().__init__(space.family, space.binder)
        self.space, self.tolerance, self.tuner = space, tolerance, Tuner(space, tolerance)
        self._suited: set[object] = set()

    @cached_property
    def trials(self) -> Family:
        """For tests of every configuration. Only winners belong in a manifest."""
        return Family(self.family.function, self.family.parameters, listed=False)

    def describe(
        self, grid: Any, stream: Stream | None, passed: Passed, to_run: bool = False
    ) -> Launch:
        call = KernelCall(self.space, passed, grid, stream)
        if tuner.overrides:
            return tuner.overrides[-1].launch_for(self, call)
        call.require_accepted(variant := self.choose(call, may_tune=to_run))
        return call.launch_with(variant)

    def needs(self, demand: Any, grid: Any, stream: Stream | None, passed: Passed) -> list[Need]:
        call = KernelCall(self.space, passed, grid, stream)
        variants, chosen = call.suitable(), tuner.backends_of(call)
        if self.tuner.is_decided(key := call.tuning_key(variants), variants, chosen[-1]):
            return super().needs(demand, grid, stream, passed)
        for variant in variants:
            try:
                launch = call.launch_with(variant)
                chosen[-1].check_grid(launch.grid)
                needs: Any = [launch.specialization]
            except ArgumentError as error:
                needs = error
            demand.enter(
                (self, key, call.arguments.key), self.binder.kernel, chosen, variant, needs
            )
        return []

    def warm(self, grid: Any, stream: Stream | None, passed: Passed) -> CacheKey:
        from ..warmup.demand import Demand

        call, demand = KernelCall(self.space, passed, grid, stream), Demand()
        can_tune = tuner.can_tune(call, tuner.at_hand(tuner.backends_of(call)[-1]))
        if can_tune or tuner.overrides or self.needs(demand, grid, stream, passed):
            return super().warm(grid, stream, passed)
        report = demand.compile()
        for failure in report.failures:
            raise failure.error or TilekitError()
        return next(iter(demand.needs)).specialization.key

    def choose(self, call: KernelCall, may_tune: bool) -> Variant:
        suitable = variants = call.suitable()
        backend = tuner.backends_of(call)[-1]
        while variants:
            variant = self.tuner.choose(call, variants, may_tune)
            if len(suitable) == 1 or self._suits(variant, call, backend, may_tune):
                return variant
            # It was chosen for another call with this tuning key. Go on as if it were filtered out.
            variants = [other for other in variants if other is not variant]
        return self.tuner.fallbacks.first_valid(suitable, call, backend)

    def _suits(self, variant: Variant, call: KernelCall, backend: Backend, may_tune: bool) -> bool:
        """Whether a variant that was chosen for one call can serve this one."""
        grid, target, gpu = call.grid_with(variant), backend.target, tuner.at_hand(backend)
        if target.architecture and grid[1] | grid[2] > LARGEST_GRID_SIDE:
            return False
        constant_grid = grid if self.family.parameters.grids else None
        if (identity := (variant, call.arguments.key, constant_grid, target)) in self._suited:
            return True
        try:
            launch = call.launch_with(variant)
            if not is_warm(variant, call, backend):
                if not target.can_compile:
                    return False
                # The launch is about to compile it, and asking first would run the front end twice.
                if may_tune and not (freezing.blocks or (gpu and call.is_captured(gpu.device))):
                    backend.warm(launch.specialization)
        except (ArgumentError, *REFUSALS):
            return False
        except CompilerError:
            if self.tuner.fallbacks.compile_error(launch, target) is None:
                raise
        if is_valid := self.tuner.fallbacks.compile_error(launch, target) is None:
            self._suited.add(identity)
        return is_valid


class Autotuner(TileKernel):
    """What `autotune` returns. Launch it as any other kernel."""

    def __init__(
        self,
        kernel: TileKernel,
        configs: list[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
        tolerance: Tolerance,
    ) -> None:
        super().__init__(kernel_of(kernel))
        self.configs, self._settings = configs, (configs, key, filter, tolerance)
        space = KernelSpace(self._kernel, configs, key, filter)
        self._launchable = self._tuner = KernelTuner(space, tolerance)
        self._launcher_type = TunedLauncher

    def with_config(self, config: Mapping[str, Any]) -> "Autotuner":
        """This kernel with one configuration, which it never tunes."""
        configs = checked_configs([config])
        return Autotuner(TileKernel(self._kernel), configs, None, None, Tolerance())

    @cached_property
    def cutile(self) -> ct.kernel:
        """The plain `ct.kernel`. With one configuration, it has that one's compile options."""
        first, *others = self._tuner.space.kernels.values()
        return TileKernel(self._kernel if others else first).cutile

    def replace_hints(self, **options: Any) -> "Autotuner":
        """This kernel with other compile options, which a configuration may override."""
        return Autotuner(super().replace_hints(**options), *self._settings)

    def __reduce__(self) -> Any:
        if under_its_name(self._family.function) is self:
            return self._family.function.__qualname__
        return Autotuner, (TileKernel(self._kernel), *self._settings)


def tuner_of(kernel: Any) -> KernelTuner:
    if not isinstance(kernel, Autotuner):
        raise ArgumentError(f"`kernel` is {kernel!r}. Pass what autotune returns.")
    return kernel._tuner


class TunedLauncher(Launcher):
    """What indexing an autotuned kernel gives."""

    __slots__ = ()
    _kernel: KernelTuner

    def config(self, /, *args: Any, **kwargs: Any) -> Config:
        """The configuration that these arguments get if nothing is tuned now."""
        return self._kernel.choose(self._call(args, kwargs), may_tune=False).config

    def tune(self, /, *args: Any, **kwargs: Any) -> TuningReport:
        """Tunes for these arguments, whatever was chosen before, and leaves them as they are."""
        return self._kernel.tuner.tune(self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: Values) -> KernelCall:
        passed = self._kernel.binder(args, kwargs)
        return KernelCall(self._kernel.space, passed, self._grid, self._stream)
