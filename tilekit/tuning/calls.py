"""One call of something that is autotuned, before its configuration is chosen."""

from abc import ABC, abstractmethod
from itertools import compress
from typing import Any

from .. import driver, symbolic
from ..arrays import Stream, View
from ..backends.cuda import streams
from ..core.backend import Launch
from ..errors import ArgumentError
from ..launching import Passed
from .space import Space, TuningKey, Values, Variant

_WIDEST_ALIGNMENT, _MOST_VERDICTS = 256, 256


class TunedCall(ABC):
    stream: Stream | None = None

    def __init__(self, space: Space, passed: Passed) -> None:
        self.space, self.passed = space, passed
        self.values = dict(zip(space.binder.names, passed, strict=True))

    @property
    @abstractmethod
    def views(self) -> list[View]:
        """Of the arrays that the caller passed."""

    @property
    @abstractmethod
    def device(self) -> int: ...

    @abstractmethod
    def scalars(self) -> list[Any]:
        """What a filter may depend on besides the arrays, and a trace has not pinned."""

    @abstractmethod
    def key_parts(self) -> list[str]:
        """Every dtype, and for the parameters that decide the choice, what else decides speed."""

    @abstractmethod
    def launches(self, variant: Variant) -> list[Launch]:
        """What the call would launch in that configuration."""

    @abstractmethod
    def has_nothing_to_do(self, variant: Variant) -> bool: ...

    def tuning_key(self, variants: list[Variant]) -> TuningKey:
        return self.space.tuning_key(self.values, self.key_parts(), variants)

    def suitable(self) -> list[Variant]:
        """The variants that the filter leaves."""
        if self.space.filter is None:
            return self.space.variants
        facts = [(v.shape, v.strides, v.address % _WIDEST_ALIGNMENT) for v in self.views]
        verdicts = _verdicts(self.space, self.values, (*facts, *self.scalars()), {})
        if not any(verdicts := symbolic.concrete(verdicts)):
            raise ArgumentError(
                f"`filter` rejects every configuration of {self.space.binder.kernel} for these"
                " arguments. Add one that suits them."
            )
        return list(compress(self.space.variants, verdicts))

    def require_accepted(self, variant: Variant) -> None:
        """A trace asks the filter about its one configuration at every call."""
        if symbolic.is_recording() and not self.space.accepts(variant, self.values):
            raise symbolic.UntraceableError("The filter has changed its mind.")

    def is_captured(self, device: int) -> bool:
        with driver.on_device(device):
            return driver.is_capturing(streams.choose(self.stream, self.views, device))


@symbolic.opaque
def _verdicts(space: Space, values: Values, facts: Any, latest: dict[Any, bytes]) -> bytes:
    """The filter's, on each variant. A trace keeps `latest`, so a repeated call need not ask."""
    if (verdicts := latest.get(facts)) is None:
        if len(latest) >= _MOST_VERDICTS:
            latest.clear()
        verdicts = latest[facts] = bytes(space.accepts(v, values) for v in space.variants)
    return verdicts
