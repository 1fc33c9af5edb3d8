"""One call of an autotuned kernel, before its configuration is chosen."""

from functools import cached_property
from typing import Any

from .. import driver
from ..arrays import Stream
from ..backends.cuda import streams
from ..core.arguments import Arguments
from ..core.backend import Launch
from ..launcher import Resolved, parse_grid
from .space import Space, Values, Variant


class TunedCall:
    def __init__(self, space: Space, values: Values, grid: Any, stream: Stream | None) -> None:
        self.space, self.values, self.grid, self.stream = space, values, grid, stream

    @cached_property
    def arguments(self) -> Arguments:
        """Those that the caller passed."""
        return self.space.describe(self.values)

    def resolve(self, variant: Variant) -> Resolved:
        values, kernel = self.values | variant.values, variant.kernel
        grid = parse_grid(self.grid(values) if callable(self.grid) else self.grid)
        return kernel, grid, tuple([values.get(name, grid) for name in kernel.parameters.names])

    def launch_with(self, variant: Variant) -> Launch:
        kernel, grid, args = self.resolve(variant)
        return kernel.describe(grid, self.stream, args)

    def is_captured(self, device: int) -> bool:
        with driver.on_device(device):
            return driver.is_capturing(streams.choose(self.stream, self.arguments.views, device))
