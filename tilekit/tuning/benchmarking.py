"""`benchmark`: a launch's or a function's time on the GPU."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from .. import backends
from ..arrays import HOST, Stream, View
from ..backends.cuda.backend import CudaBackend
from ..core.arguments import require_storage
from ..core.backend import Launch
from ..errors import GpuError
from ..inspection import gpus
from ..inspection.cost import Cost, total
from ..kernel import TileKernel
from ..launcher import Launcher, describe
from . import rehearsal
from .bench import Bench
from .function_calls import arrays_in, leaves
from .journal import effects_of
from .repeater import Repeater, each_launch

_DISCARDED_SAMPLES = 3
_FEWEST_SAMPLES, _MOST_SAMPLES, _SECONDS = 5, 200, 0.1


@dataclass(frozen=True)
class Timing:
    gpu: str
    samples: list[float] = field(repr=False)
    _count: Callable[[], Cost] = field(repr=False)

    @property
    def seconds(self) -> float:
        """The median."""
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Seconds from the first decile to the last."""
        deciles = statistics.quantiles(self.samples, n=10, method="inclusive")
        return deciles[-1] - deciles[0]

    @cached_property
    def cost(self) -> Cost:
        """Counted when first asked for, on the arguments as they then are."""
        return self._count()

    @property
    def roofline(self) -> float:
        """The share of this time that the GPU's peak rates would take."""
        return self.cost.lower_bound() / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.seconds * 1e6:.1f} µs (spread {self.spread * 1e6:.1f}, {len(self.samples)}"
            f" samples) on the {self.gpu}, at {self.roofline:.0%} of the roofline"
        )


def benchmark(launcher: Any, /, *args: Any, **kwargs: Any) -> Timing:
    """Times `kernel[grid]`, or a function that launches kernels, from a cold L2. It leaves the
    arguments as they are."""
    if callable(launcher) and not isinstance(launcher, Launcher | TileKernel):
        return _of_function(launcher, args, kwargs)
    untuned = describe(launcher, args, kwargs)
    untuned.arguments.require_storage()
    backend = _gpu_backend(untuned.arguments.device, untuned.stream)
    launch = describe(launcher, args, kwargs, to_run=True)
    backend.check_grid(launch.grid)
    cubin, gpu = backend.cubin(launch, 0), gpus.at_hand(backend.device)
    with Bench(launch.arguments.views, backend.device, launch.stream) as bench:
        timer = bench.timer_of(cubin, launch, effects_of(launch.family.get(cubin.key)))
        samples = _samples(lambda: bench.sample([timer])[0])
    return Timing(gpu.name, samples, partial(_count, gpu, launch))


def _of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Timing:
    run, values = partial(function, *args, **kwargs), {"args": args, "kwargs": kwargs}
    require_storage([leaf for _, leaf in leaves("args", values, True) if isinstance(leaf, View)])
    arrays = arrays_in(values)
    launches = () if arrays else rehearsal.launches_of(run, arrays)
    devices = [*(view.device for view in arrays), *(own.arguments.device for own in launches)]
    backend = _gpu_backend(max(devices, default=HOST), None)
    with Bench([], backend.device, None) as bench:
        (repeater := Repeater(arrays, lambda launch: launch)).learn(run)  # which tunes
        samples = _samples(partial(repeater.seconds, run, bench))
    gpu = gpus.at_hand(backend.device)
    return Timing(
        gpu.name, samples, lambda: total(each_launch(partial(_count, gpu), run, arrays), gpu)
    )


def _gpu_backend(device: int, stream: Stream | None) -> CudaBackend:
    if not isinstance(backend := backends.resolve(device, stream), CudaBackend):
        raise GpuError(
            "These arguments would run on the reference backend, whose time is no GPU's."
            ' Pass arrays on a GPU, or benchmark under tilekit.backend("cuda").'
        )
    return backend


def _samples(sample: Callable[[], float]) -> list[float]:
    for _ in range(_DISCARDED_SAMPLES):
        sample()
    samples, deadline = list[float](), time.perf_counter() + _SECONDS
    while len(samples) < (_MOST_SAMPLES if time.perf_counter() < deadline else _FEWEST_SAMPLES):
        samples.append(sample())
    return samples


def _count(gpu: gpus.Gpu, launch: Launch) -> Cost:
    from ..inspection import counting

    bytecode = launch.specialization.export()
    return counting.count(bytecode, launch.grid, launch.arguments, launch.stream, gpu)
