"""`assert_matches`: a function that launches kernels, beside its plain reference."""

import contextlib
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from tilekit_reference.sanitizer import SanitizerError

from ..arrays import ALIGNMENT, View, dtypes
from ..arrays.torch_state import is_tensor
from ..backends.cuda.status import gpu_status
from ..errors import ArgumentError
from ..support import caller
from ..tuning.tolerance import Tolerance
from .allowance import Allowance, bits_of
from .calls import Call, Output
from .rounding import FairRounding
from .trial import Trial, Writes, surroundings

_NOISY_RUNS, _HOPELESS = 6, 8
"""After two such runs, an error of so many times what is allowed needs no more."""
_HYPOTHESIS_CLOCK, _UNCOUNTED = "hypothesis.internal.conjecture.junkdrawer", "_gc_cumulative_time"
_PLACES = {"reference": "on the reference backend", "cuda": "on the GPU"}


class _Finding(SanitizerError, AssertionError):
    pass


def assert_matches(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    gradients: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Asserts that a function which launches kernels returns and writes what `reference` does.

    Both get copies of the arguments. The function runs under the sanitizer, on the GPU too if there
    is one, and with every configuration of each autotuned kernel. With `gradients`, those of the
    float tensors are compared as well. The allowed error is worked out, unless you give one.
    """
    __tracebackhide__ = True
    for name, value in (("function", function), ("reference", reference)):
        if not callable(value):
            raise ArgumentError(f"`{name}` is a {type(value).__name__}. Pass a function.")
    tolerance = None if rtol is None and atol is None else Tolerance(rtol, atol).checked()
    with _outside_the_deadline(), contextlib.ExitStack() as stack:
        call, gpu = Call(args, kwargs, _positional_names(function, reference)), gpu_status()
        stack.enter_context(surroundings(call.is_on_gpu, gpu.architecture))
        check = _Check(function, call, *_references(reference, call, gradients), tolerance)
        for backend in ("reference", "cuda")[: 1 + gpu.usable]:
            for number in count():
                check.compare(trial := Trial(backend, number))
                if number + 1 >= trial.most_configs:
                    break


def _positional_names(*functions: Callable[..., Any]) -> list[str]:
    for function in functions:
        with contextlib.suppress(ValueError):  # it has no signature
            parameters = inspect.signature(function).parameters.values()
            if names := [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]:
                return names
    return []


@contextlib.contextmanager
def _outside_the_deadline() -> Iterator[None]:
    """A new layout compiles, which takes longer than Hypothesis allows an example by default.

    So the time is added to that of garbage collection, which Hypothesis does not count.
    """
    started, clock = time.perf_counter(), sys.modules.get(_HYPOTHESIS_CLOCK)
    yield
    if clock and _UNCOUNTED in vars(clock):
        vars(clock)[_UNCOUNTED] += time.perf_counter() - started


def _references(
    reference: Callable[..., Any], call: Call, gradients: bool
) -> tuple[dict[str, Output], dict[str, Output]]:
    """The reference's outputs in float64, and in the operands' own dtypes."""

    def attempt(dtype: str | None) -> dict[str, Output] | Exception:
        try:
            with np.errstate(all="ignore"):
                return call.run(reference, dtype)
        except Exception as error:  # a CPU lacks some ops in some dtypes
            return error

    if gradients:
        call.differentiated = _differentiable(call, map(attempt, (None, "float64")))
    exact, plain = attempt("float64"), attempt(None)
    if isinstance(plain, Exception) and isinstance(exact, Exception):
        raise plain
    if isinstance(exact, Exception):
        caller.warn(f"`reference` fails in float64, so its own errors count as right: {exact}")
    own = {} if isinstance(plain, Exception) else plain
    return (own if isinstance(exact, Exception) else exact), own


def _differentiable(call: Call, runs: Iterable[dict[str, Output] | Exception]) -> list[str]:
    """The float tensors that the reference leaves alone, or those of them that ask."""
    tensors = [view for view in call.views if is_tensor(view.array) and "float" in view.dtype]
    if asking := [view.name for view in tensors if view.array.requires_grad]:
        return asking
    after = next((run for run in runs if not isinstance(run, Exception)), None)
    before = call.run(lambda *args, **kwargs: None)

    def is_kept(view: View) -> bool:
        old, new = (run[f"argument `{view.name}`"].values for run in (before, after or before))
        return np.array_equal(old.astype(np.float64), new.astype(np.float64), equal_nan=True)

    if not (tensors := [*filter(is_kept, tensors)]):
        raise ArgumentError("`gradients` needs a float torch tensor among the arguments. Pass one.")
    return [view.name for view in tensors]


class _Check:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        exact: dict[str, Output],
        plain: dict[str, Output],
        tolerance: Tolerance | None,
    ) -> None:
        self._function, self._call, self._tolerance = function, call, tolerance
        self._exact, self._plain = exact, {name: own.values for name, own in plain.items()}
        self._operands = [dtypes.numpy_dtype(view.dtype) for view in call.views]
        self._has_warned = False

    def compare(self, trial: Trial) -> None:
        __tracebackhide__ = True
        try:
            ours = self._run(trial)
        except SanitizerError as error:
            (failure := _Finding(error.finding)).add_note(self._conditions(trial))
            raise failure from None
        except Exception as error:
            error.add_note(self._conditions(trial))
            raise
        if not (trial.launches or self._has_warned) and all(view.span for view in self._call.views):
            self._has_warned = True
            caller.warn("`function` launched no cuTile kernel, so none was checked.")
        if problem := self._mismatched_outputs(ours) or self._wrong_element(trial, ours):
            raise AssertionError(f"{problem}\n{self._conditions(trial)}")

    def _run(self, trial: Trial) -> dict[str, Output]:
        with trial.in_force():
            return self._call.run(self._function)

    def _mismatched_outputs(self, ours: dict[str, Output]) -> str | None:
        for name in self._exact | ours:
            own, due = (
                f"of shape {run[name].values.shape}" if name in run else "missing"
                for run in (ours, self._exact)
            )
            if own != due:
                return f"{name.capitalize()} is {own}, and the reference's is {due}."
        return None

    def _wrong_element(self, trial: Trial, ours: dict[str, Output]) -> str | None:
        with np.errstate(all="ignore"):
            if self._tolerance:
                allowances: dict[str, Allowance] = {}
                excesses = {
                    name: self._tolerance.excess(self._exact[name].values.astype(own.dtype), own)
                    for name, (own, _) in ours.items()
                }
            else:
                allowances = self._allowances(trial, ours)
                excesses = {name: own.excess() for name, own in allowances.items()}
        for name, excess in excesses.items():
            if excess.any():
                index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
                own, due = (run[name].values[index] for run in (ours, self._exact))
                most = allowances[name].allowed(index) if allowances else None
                allowed = "" if most is None else f" Rounding explains an error of {most:.3g}."
                return (
                    f"{np.count_nonzero(excess)} of {excess.size} elements of {name} are wrong. The"
                    f" worst is element {index}: {own}, where the reference has {due}.{allowed}\n"
                    + self._writer(trial, name, index)
                )
        return None

    def _allowances(self, trial: Trial, ours: dict[str, Output]) -> dict[str, Allowance]:
        """The noise takes further runs, so it is measured only if an error needs explaining."""
        bits = bits_of([*self._operands, *(own.dtype for own in self._plain.values())])
        most = bits_of([np.dtype(np.float32)] * trial.has_rounded_scalars)
        found = {
            name: Allowance(own, self._exact[name].values, self._plain.get(name), bits, most)
            for name, (own, _) in ours.items()
        }
        random = np.random.default_rng(0)
        for number in range(_NOISY_RUNS):
            worst = max((own.excess().max(initial=0) for own in found.values()), default=0)
            if not worst or (number >= 2 and worst > _HOPELESS):
                break
            # The order of blocks decides that of atomic sums.
            seed = number if number % 2 else None
            noisy = Trial(
                "reference", trial.number, lambda _: FairRounding(bits, most, random), seed
            )
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                for name, (other, _) in self._run(noisy).items():  # noise may upset an index
                    found[name].add_noise(other)
        return found

    def _writer(self, trial: Trial, name: str, index: tuple[int, ...]) -> str:
        writes = Writes()
        view = self._run(again := Trial("reference", trial.number, writes.observer))[name].view
        address = view and view.address + int(np.dot(index, view.strides)) * view.itemsize
        if address and (writer := writes.writer_of(address)):
            return f"It was written by {writer}"
        kernels = dict.fromkeys(launch.arguments.key.kernel for launch in again.launches)
        return f"No kernel wrote it there. These were launched: {', '.join(kernels) or 'none'}."

    def _conditions(self, trial: Trial) -> str:
        lines = [f"This was {_PLACES[trial.backend]}, with", *map(_layout, self._call.views)]
        lines += [f"{kernel} under {config}" for kernel, config in trial.configs.items()]
        return "\n  ".join(lines)


def _layout(view: View) -> str:
    layout = "contiguous" if view.is_contiguous else f"strides {view.strides}"
    alignment = "" if view.is_aligned else f", not aligned to {ALIGNMENT} bytes"
    return f"`{view.name}`: {view.dtype} of shape {view.shape}, {layout}{alignment}"
