"""One call of an autotuned kernel, before its configuration is chosen."""

from functools import cached_property
from itertools import compress
from typing import Any

from .. import driver, symbolic
from ..arrays import Stream
from ..backends.cuda import streams
from ..core.arguments import Arguments, Scalar
from ..core.backend import Grid, Launch
from ..errors import ArgumentError
from ..launching import Passed, grid_for
from .space import Space, Values, Variant

_WIDEST_ALIGNMENT, _MOST_VERDICTS = 256, 256


class TunedCall:
    def __init__(self, space: Space, passed: Passed, grid: Any, stream: Stream | None) -> None:
        self.space, self.grid, self.stream = space, grid, stream
        self.values = dict(zip(space.binder.names, passed, strict=True))

    @cached_property
    def arguments(self) -> Arguments:
        """Those that the caller passed."""
        return self.space.describe(self.values)

    def suitable(self) -> list[Variant]:
        """The variants that the filter leaves."""
        if self.space.filter is None:
            return self.space.variants
        facts = [(v.shape, v.strides, v.address % _WIDEST_ALIGNMENT) for v in self.arguments.views]
        numbers = [value.value for value in self.arguments.values if isinstance(value, Scalar)]
        verdicts = symbolic.concrete(_verdicts(self.space, self.values, (*facts, *numbers), {}))
        if not any(verdicts):
            raise ArgumentError(
                f"`filter` rejects every configuration of {self.space.binder.kernel} for these"
                " arguments. Add one that suits them."
            )
        return list(compress(self.space.variants, verdicts))

    def grid_with(self, variant: Variant) -> Grid:
        return grid_for(self.grid, self.values | variant.values)

    def launch_with(self, variant: Variant) -> Launch:
        values, kernel = self.values | variant.values, variant.kernel
        passed = tuple([values[name] for name in kernel.binder.names])
        return kernel.describe(self.grid_with(variant), self.stream, passed)

    def is_captured(self, device: int) -> bool:
        with driver.on_device(device):
            return driver.is_capturing(streams.choose(self.stream, self.arguments.views, device))


@symbolic.opaque
def _verdicts(space: Space, values: Values, facts: Any, latest: dict[Any, bytes]) -> bytes:
    """The filter's, on each variant. A trace keeps `latest`, so a repeated call need not ask."""
    if (verdicts := latest.get(facts)) is None:
        if len(latest) >= _MOST_VERDICTS:
            latest.clear()
        verdicts = latest[facts] = bytes(space.accepts(v, values) for v in space.variants)
    return verdicts
