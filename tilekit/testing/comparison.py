"""Repeats a program's GPU launches on the reference backend, and compares what they wrote."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cuda.tile as ct
import numpy as np

from tilekit_reference.interpreter.group import Group
from tilekit_reference.interpreter.group import Launch as Run
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.plan import Plan
from tilekit_reference.ir import Op
from tilekit_reference.ir.elements import Array

from .. import driver
from ..arrays import overlapping
from ..arrays.torch_state import is_tracing, untraced
from ..backends.cuda import staging, streams
from ..core import modes
from ..core.arguments import Arguments, Scalar
from ..core.backend import Launch
from ..emulation.cutile_on_cpu import plain_launcher
from ..emulation.patches import Patches
from ..launcher import describe
from ..tuning.tolerance import Tolerance
from . import rounding
from .kernel_coverage import Kernel
from .replay import Replay, Results, results

AGREE, DIFFER = "agree", "DIFFER"
_WITHIN_NOISE = "agree within rounding noise"
_LABELS = "on the reference backend", "on the GPU"


@dataclass
class Tally:
    launches: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """Of the distinct launches."""
    difference: str | None = None
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        self.launches += other.launches
        self.outcomes += other.outcomes
        self.difference = self.difference or other.difference


class _OutOfTime(Exception):
    pass


class _Repeat(Observer):
    """Keeps a repeated launch silent, and within its kernel's time."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def start(self, launch: Run, plan: Plan, written: set[int]) -> None:
        launch.quiet = launch.memory.forgiving = True

    def before(self, op: Op, group: Group, operands: Sequence[Array]) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime


class Comparison:
    """`mib` bounds the arrays of one launch, and `seconds` the time spent on one kernel."""

    def __init__(self, mib: float, seconds: float, padding: str | None) -> None:
        self.mib, self.seconds = mib, seconds
        # The sanitizer reports undetermined padding whatever it holds, and a GPU often gives zero.
        self._padding = padding or "zero"
        self.tallies: dict[Kernel, Tally] = defaultdict(Tally)
        self._seen: set[object] = set()
        self._lock = threading.RLock()

    def install(self, patches: Patches) -> None:
        plain_launch = ct.launch

        def launch(stream: Any, grid: Any, kernel: Any, args: Any, /, **options: Any) -> Any:
            if is_tracing():
                return untraced(launch)(stream, grid, kernel, args, **options)
            submit = partial(plain_launch, stream, grid, kernel, args, **options)
            try:
                described = describe(plain_launcher(kernel, grid, stream), tuple(args), {})
            except Exception as error:
                submit()  # if the call is wrong, this says so in cuTile's own words
                tally = self.tallies[Kernel.of(kernel)]
                return tally.add(Tally(1, Counter([_left_out(error)])))
            return self.compare(described, submit, _obstacle_on_gpu(described))

        def hook(launch: Launch, submit: Callable[[], None]) -> None:
            if launch.arguments.device < 0 or modes.forced_backend() == "reference":
                return submit()
            return self.compare(launch, submit, _obstacle_on_gpu(launch))

        patches.attribute(ct, "launch", launch)
        patches.enter_context(modes.hooked(hook))

    def compare(
        self, launch: Launch, submit: Callable[[], Any], obstacle: str | None = None
    ) -> None:
        """Calls `submit`, and tallies whether it wrote what the reference backend does.

        An `obstacle` is a reason to leave the launch out.
        """
        arguments, function = launch.arguments, launch.family.function
        identity = function, arguments.key, launch.grid, _values(arguments)
        with self._lock:
            tally = self.tallies[Kernel.of(function)]
            tally.launches += 1
            is_own = identity not in self._seen and 0 not in launch.grid
            self._seen.add(identity)
            if is_own and (obstacle := obstacle or self._exceeded_budget(arguments, tally)):
                tally.outcomes[f"left out ({obstacle})"] += 1
        if obstacle or not is_own:
            submit()
            return
        replay = Replay(launch)
        submit()
        theirs = None
        try:
            theirs = results(staging.host_copies(arguments.views, launch.stream))
        finally:  # after a fault on the GPU, the findings are what explains it
            with self._lock:
                started = time.monotonic()
                deadline = started + self.seconds - tally.seconds
                tally.outcomes[self._outcome(replay, theirs, tally, deadline)] += 1
                tally.seconds += time.monotonic() - started

    def _exceeded_budget(self, arguments: Arguments, tally: Tally) -> str | None:
        groups = overlapping(arguments.views)
        size = sum(max(v.address + v.span for v in views) - views[0].address for views in groups)
        if size > self.mib * 2**20:
            return f"over {self.mib:g} MiB"
        return f"over {self.seconds:g} s" if tally.seconds > self.seconds else None

    def _outcome(
        self, replay: Replay, theirs: Results | None, tally: Tally, deadline: float
    ) -> str:
        try:
            with (
                modes.changed(padding=self._padding),
                modes.observing(partial(_Repeat, deadline)),
            ):
                ours = replay.run("reference")
                if theirs is None:
                    return "left out (it failed on the GPU)"
                # The sanitizer has reported its findings, so further runs go without it.
                with modes.changed(sanitizer=Observer, orders=0):
                    return _verdict(replay, ours, theirs, tally)
        except _OutOfTime:
            return f"left out (over {self.seconds:g} s)"
        except Exception as error:  # the program ran, and must go on as it would have
            return _left_out(error)


def _obstacle_on_gpu(launch: Launch) -> str | None:
    if (device := launch.arguments.device) < 0:
        return "no array on a GPU"
    with driver.on_device(device):
        stream = streams.choose(launch.stream, launch.arguments.views, device)
        return "captured in a CUDA graph" if driver.is_capturing(stream) else None


def _verdict(replay: Replay, ours: Results, theirs: Results, tally: Tally) -> str:
    changed = (name for name in ours if ours[name].tobytes() != theirs[name].tobytes())
    excesses = {name: Tolerance().excess(ours[name], theirs[name]) for name in changed}
    if not (excesses := {name: excess for name, excess in excesses.items() if excess.any()}):
        return AGREE
    try:
        jittered = []
        for direction in (1, -1):
            with modes.observing(partial(rounding.Jitter, direction)):
                jittered.append(replay.run("reference"))
        outcome = _WITHIN_NOISE
        for name, excess in excesses.items():
            noise = rounding.noise(ours[name], [run[name] for run in jittered])
            if not (excess := np.maximum(excess - noise, 0)).any():
                continue
            with modes.schedule(0 if math.prod(replay.launch.grid) < 64 else 1):
                if Tolerance().excess(ours[name], replay.run("reference")[name]).any():
                    outcome = f"left out (`{name}` depends on the order of blocks)"
                    continue
            text = replay.difference(name, excess, ours[name], theirs[name], _LABELS)
            tally.difference = tally.difference or text
            return DIFFER
    except _OutOfTime:
        return "left out (beyond the tolerance, with no time left to rule out rounding noise)"
    return outcome


def _values(arguments: Arguments) -> tuple[object, ...]:
    """What tells two launches of one key apart. Floats and the arrays' contents do not."""
    numbers = (v.value for v in arguments.values if isinstance(v, Scalar))
    layouts = ((view.shape, view.strides) for view in arguments.views)
    return *(number for number in numbers if not isinstance(number, float)), *layouts


def _left_out(error: Exception) -> str:
    return f"left out ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
