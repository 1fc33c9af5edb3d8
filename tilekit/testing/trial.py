"""The conditions of one run of a function under test: its backend, configurations and checks."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cuda.tile as ct
import numpy as np

from tilekit_reference.interpreter.memory.space import Buffer
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.tracing import AccessRecorder
from tilekit_reference.ir import Op

from .. import backends, emulation
from ..arrays import HOST
from ..core import modes
from ..core.arguments import Arguments, Scalar
from ..core.backend import Backend, Launch
from ..emulation import mixing, unwritten
from ..emulation.cutile_on_cpu import plain_launcher
from ..emulation.patches import Patches
from ..errors import TilekitError
from ..sanitizing import Log, Waivers
from ..support import parallel
from ..tuning import tuner
from ..tuning.calls import TunedCall
from ..tuning.fallbacks import Fallbacks
from ..tuning.function_calls import FunctionCall
from ..tuning.kernel_calls import KernelCall
from ..tuning.kernels import KernelTuner
from ..tuning.space import Variant
from ..warmup.screening import no_configuration_works

_LIBRARIES = ("tilekit", "numpy", "ml_dtypes", "torch", "cuda", "hypothesis")


@dataclass
class Trial:
    """Whatever is autotuned takes the configuration with this `number`, counting round."""

    backend: str = "reference"
    number: int = 0
    observer: Callable[[Launch], Observer] | None = None
    """It takes the place of the sanitizer."""
    seed: int | None = None
    launches: list[Launch] = field(default_factory=list)
    configs: dict[str, Any] = field(default_factory=dict)
    most_configs: int = 1
    _fallbacks: Fallbacks = field(default_factory=Fallbacks)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """In every thread, since autograd has its own."""
        tuner.overrides.append(self)
        try:
            with modes.hooked(self._launch):
                yield
        finally:
            tuner.overrides.pop()

    @property
    def has_rounded_scalars(self) -> bool:
        """A kernel receives a Python float as a float32, whatever its arrays hold."""
        values = (value for launch in self.launches for value in launch.arguments.values)
        floats = (own.value for own in values if isinstance(own, Scalar) and own.dtype == "float32")
        return any(float(np.float32(value)) != value for value in floats)

    def _in_turn(self, call: TunedCall) -> tuple[list[Variant], Backend]:
        """This trial's configuration comes first."""
        variants = call.suitable()
        self.most_configs = max(self.most_configs, len(variants))
        first = self.number % len(variants)
        with modes.changed(backend=self.backend):
            return variants[first:] + variants[:first], backends.resolve(HOST)

    def variant_for(self, call: FunctionCall) -> Variant:
        variants, backend = self._in_turn(call)
        variant = self._fallbacks.first_valid(variants, call, backend)
        self.configs[call.space.binder.kernel] = variant.config
        return variant

    def launch_for(self, chooser: KernelTuner, call: KernelCall) -> Launch:
        variants, backend = self._in_turn(call)

        def compiled(launch: Launch) -> Launch | Exception:
            try:
                backend.warm(launch.specialization)
            except (ct.TileError, TilekitError) as error:
                return error
            return launch

        def described(variant: Variant) -> Launch:
            launch = call.launch_with(variant)._replace(family=chooser.trials)
            return launch if self.backend == "cuda" else _without_hints(launch)

        if self.backend == "cuda" and not self.number:
            jobs = [partial(compiled, described(variant)) for variant in variants]
            parallel.run(jobs, f"compiling {chooser.binder.kernel}", "configurations")
        errors = []
        # One that does not compile is passed over, as tuning passes over it.
        for variant in variants:
            if isinstance(launch := compiled(described(variant)), Launch):
                self.configs[chooser.binder.kernel] = variant.config
                return launch
            errors.append(launch)
        raise no_configuration_works(chooser.binder.kernel, variants[0].config, errors[0])

    def _launch(self, launch: Launch, submit: Callable[[], None]) -> None:
        self.launches.append(launch)
        checks: dict[str, Any] = {"backend": self.backend, "target": None}
        if self.observer:
            observer = self.observer(launch)
            checks |= {"sanitizer": lambda: observer, "orders": 0, "seed": self.seed}
        elif self.backend == "reference":
            checks["sanitizer"] = Log(Waivers()).sanitizer()
        with modes.changed(**checks):
            submit()


def _without_hints(launch: Launch) -> Launch:
    """Hints and options change no result on the reference backend, and each would compile anew."""
    parameters = launch.family.parameters.without_hints
    return launch._replace(arguments=Arguments(parameters, (), launch.grid, launch.args))


class Writes:
    """Which kernel, block and line wrote each address last."""

    def __init__(self) -> None:
        self._stores: list[tuple[np.ndarray, np.ndarray, AccessRecorder, Op]] = []

    def observer(self, launch: Launch) -> Observer:
        views = {view.name: view for view in launch.arguments.views}

        def record(op: Op, buffer: Buffer, offsets: np.ndarray, blocks: np.ndarray) -> None:
            addresses = views[buffer.name].address + offsets.astype(np.int64) * buffer.itemsize
            self._stores.append((addresses, blocks, recorder, op))

        return (recorder := AccessRecorder(record, loads=False))

    def writer_of(self, address: int) -> str | None:
        for addresses, blocks, recorder, op in reversed(self._stores):
            for block in blocks[addresses == address][-1:]:
                launch = recorder.launch
                return f"block {launch.block(block)} of kernel {launch.name}:\n{op.location}"
        return None


@contextmanager
def surroundings(is_on_gpu: bool, architecture: str | None) -> Iterator[None]:
    """A function that was written for a GPU runs, and what it does not write cannot look right."""
    with Patches() as patches:
        if is_on_gpu:
            patches.attribute(ct, "launch", _launch)
        elif not emulation.active:
            patches.enter_context(emulation.plain_cutile_on_cpu(architecture))
        patches.callback(mixing.is_allowed.reset, mixing.is_allowed.set(True))
        for name in ("empty", "empty_like"):
            patches.attribute(np, name, _marking(getattr(np, name)))
        if torch := sys.modules.get("torch"):
            _fill_empty_tensors(patches, torch)
        patches.enter_context(modes.changed(sanitizer=Observer))  # so that allocations are marked
        yield


def _launch(stream: Any, grid: Any, kernel: Any, args: Any, /, **options: Any) -> None:
    plain_launcher(kernel, grid, stream).with_options(**options)(*args)


def _marking(allocate: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def empty(*args: Any, **kwargs: Any) -> np.ndarray:
        array = allocate(*args, **kwargs)
        is_users = not sys._getframe(1).f_globals.get("__name__", "").startswith(_LIBRARIES)
        if is_users and not array.dtype.hasobject:
            unwritten.mark(array, allocate.__name__)
        return array

    return empty


def _fill_empty_tensors(patches: ExitStack, torch: Any) -> None:
    """With NaN, also inside custom ops. Freed memory could hold an earlier run's right answer."""
    if not torch.are_deterministic_algorithms_enabled():
        patches.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic")
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        patches.callback(torch._C._set_deterministic_algorithms, False, warn_only=only_warns)
        torch._C._set_deterministic_algorithms(True, warn_only=True)
