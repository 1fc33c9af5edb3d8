"""`autotune`: a kernel that picks its own configuration."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ..core.identity import under_its_name
from ..core.parameters import names_in
from ..errors import ArgumentError
from ..kernel import TileKernel, kernel_of
from ..launcher import Launcher
from .calls import TunedCall
from .configs import Config
from .space import Key, Space, Values
from .tolerance import Tolerance
from .trials import TuningReport
from .tuner import Tuner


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
        if unknown := set(tolerance.ignored) - set(kernel_of(kernel).family.parameters.names):
            raise ArgumentError(f"`ignore` names {sorted(unknown)}. Name the kernel's parameters.")
        return Autotuner(kernel, [Config(**config) for config in listed], key, filter, tolerance)

    return decorate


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
        self._launchable = self._tuner = Tuner(Space(self._kernel, configs, key, filter), tolerance)
        self._launcher_type = TunedLauncher

    def with_config(self, config: Mapping[str, Any]) -> "Autotuner":
        """This kernel with one configuration, which it never tunes."""
        return autotune([config])(TileKernel(self._kernel))

    def replace_hints(self, **options: Any) -> "Autotuner":
        """This kernel with other compile options, which a configuration may override."""
        return Autotuner(super().replace_hints(**options), *self._settings)

    def __reduce__(self) -> Any:
        if under_its_name(self._family.function) is self:
            return self._family.function.__qualname__
        return Autotuner, (TileKernel(self._kernel), *self._settings)


def tuner_of(kernel: Any) -> Tuner:
    if not isinstance(kernel, Autotuner):
        raise ArgumentError(f"`kernel` is {kernel!r}. Pass what autotune returns.")
    return kernel._tuner


class TunedLauncher(Launcher):
    """What indexing an autotuned kernel gives."""

    __slots__ = ()
    _kernel: Tuner

    def config(self, /, *args: Any, **kwargs: Any) -> Config:
        """The configuration that these arguments get if nothing is tuned now."""
        return self._kernel.choose(self._call(args, kwargs), may_tune=False).config

    def tune(self, /, *args: Any, **kwargs: Any) -> TuningReport:
        """Tunes for these arguments, whatever was chosen before, and leaves them as they are."""
        return self._kernel.tune(self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: Values) -> TunedCall:
        passed = self._kernel.binder(args, kwargs)
        return TunedCall(self._kernel.space, passed, self._grid, self._stream)
