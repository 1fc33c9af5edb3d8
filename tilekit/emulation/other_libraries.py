"""What programs use beside torch and CuPy: Triton's timer, and NVIDIA's own bindings."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import driver
from . import timing
from .device import not_served
from .patches import Patches

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min, "max": max, "mean": statistics.mean, "median": statistics.median, "all": list,
}  # fmt: skip
_CALL_OF_THE_DRIVER = re.compile(r"cu(da)?[A-Z]")


def install(patches: Patches) -> None:
    def serve_timers(testing: Any) -> None:
        patches.attribute(testing, "do_bench", _do_bench)
        patches.attribute(
            testing, "do_bench_cudagraph", lambda fn, *a, **k: _do_bench(fn, 0, *a, **k)
        )

    def refuse_calls(module: Any) -> None:
        for name, value in [] if driver.has_device() else list(vars(module).items()):
            is_call = _CALL_OF_THE_DRIVER.match(name) and not isinstance(value, type)
            if (is_call and callable(value)) or name == "Device":
                patches.attribute(module, name, not_served(f"{module.__name__}.{name}"))

    patches.after_import("triton.testing", serve_timers)
    for name in ("core", "core.experimental", "bindings.driver", "bindings.runtime"):
        patches.after_import(f"cuda.{name}", refuse_calls)


def _do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds of one call, after another that compiles. More would say no more."""
    timing.note()
    for _ in range(2):
        for tensor in grad_to_none or ():
            tensor.grad = None
        started = time.perf_counter()
        fn()
        times = [(time.perf_counter() - started) * 1e3]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found
