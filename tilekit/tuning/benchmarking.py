"""`benchmark`: a launch's time on the GPU."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .. import backends
from ..backends.cuda import cubins
from ..backends.cuda.backend import CudaBackend
from ..core import convention
from ..errors import GpuError
from ..inspection import gpus
from ..inspection.cost import Cost
from ..launcher import describe
from .bench import Bench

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
    """Times `kernel[grid]` from a cold L2, and leaves the arguments as they are."""
    untuned = describe(launcher, args, kwargs)
    untuned.arguments.require_storage()
    backend = backends.resolve(untuned.arguments.device, untuned.stream)
    if not isinstance(backend, CudaBackend):
        raise GpuError(
            "These arguments would run on the reference backend, whose time is no GPU's."
            ' Pass arrays on a GPU, or benchmark under tilekit.backend("cuda").'
        )
    launch = describe(launcher, args, kwargs, to_run=True)
    arguments = launch.arguments
    backend.check_grid(launch.grid)
    cubin = backend.cubin(launch, 0)
    bytecode = launch.family.get(cubin.key).export()
    read = convention.arrays_at(arguments, cubins.analyse(bytecode)[1].read)
    with Bench(arguments.views, backend.device, launch.stream) as bench:
        written = convention.outputs(arguments, cubin.written)
        bench.protect([view.name for view in written], [view.name for view in read])
        timers = [bench.timer(bench.pack(cubin, launch), bench)]
        bench.sample(timers * 3)
        samples: list[float] = []
        deadline = time.perf_counter() + _SECONDS
        while len(samples) < (_MOST_SAMPLES if time.perf_counter() < deadline else _FEWEST_SAMPLES):
            samples += bench.sample(timers)

    def count() -> Cost:
        from ..inspection import counting

        return counting.count(bytecode, launch.grid, arguments, launch.stream, gpu)

    gpu = gpus.at_hand(backend.device)
    return Timing(gpu.name, samples, count)
