"""A kernel's space of configurations, and one call of it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

from .. import symbolic
from ..arrays import Stream, View
from ..compiler import frontend
from ..core.arguments import Arguments, Scalar
from ..core.backend import Grid, Launch
from ..core.keys import ArrayKey, ConstantKey, Options, details
from ..errors import ArgumentError
from ..launching import Kernel, Passed, grid_for
from .calls import TunedCall
from .configs import Config
from .space import Key, Space, Values, Variant, bucket, layout


class KernelSpace(Space):
    def __init__(
        self,
        kernel: Kernel,
        configs: Sequence[Config],
        key: Key,
        filter: Callable[[Values], Any] | None,
    ) -> None:
        self.family, self._kernel, binder = kernel.family, kernel, kernel.binder
        named = {name for config in configs for name in config}
        if unknown := named - {*binder.names, *frontend.OPTIONS}:
            raise ArgumentError(
                f"`configs` set {sorted(unknown)}, which {binder.kernel} does not have. Choose"
                f" from {[*binder.names, *frontend.OPTIONS]}."
            )
        tuned = [name for name in binder.names if name in named]
        super().__init__(self.family.function, binder.passed, tuned, configs, key, filter)
        self.kernels = {own: Kernel(self.family, own.options) for own in self.variants}
        self.untuned = self.family.parameters.only(self.binder.names)

    def _options(self, config: Config) -> Options:
        names = self.family.parameters.names
        return self._kernel.options_with(**{n: v for n, v in config.items() if n not in names})


class KernelCall(TunedCall):
    space: KernelSpace

    def __init__(self, space: KernelSpace, passed: Passed, grid: Any, stream: Stream | None):
        super().__init__(space, passed)
        self.grid, self.stream = grid, stream

    @cached_property
    def arguments(self) -> Arguments:
        """Those that the caller passed."""
        return Arguments(self.space.untuned, (), (0, 0, 0), self.passed)

    @property
    def views(self) -> list[View]:
        return self.arguments.views

    @property
    def device(self) -> int:
        return self.arguments.device

    def scalars(self) -> list[Any]:
        return [value.value for value in self.arguments.values if isinstance(value, Scalar)]

    def key_parts(self) -> list[str]:
        parts, values = [], iter(self.arguments.values)
        for name, leaf in details(self.arguments.key).leaves:
            counts = self.space.decides(name)
            if isinstance(leaf, ConstantKey):
                parts += [f"{name}={leaf.value!r}"] * counts
            elif isinstance(value := next(values), Scalar):
                if counts and leaf.dtype != "float32":
                    parts.append(f"{name}={bucket(cast(int, value.value))}")
            else:
                assert isinstance(leaf, ArrayKey)
                views = [value] if isinstance(value, View) else value.views
                parts.append(f"{name}={leaf.dtype}{_layout(leaf, views) if counts else ''}")
        return parts

    def grid_with(self, variant: Variant) -> Grid:
        return grid_for(self.grid, self.values | variant.values)

    def launch_with(self, variant: Variant) -> Launch:
        values, kernel = self.values | variant.values, self.space.kernels[variant]
        passed = tuple([values[name] for name in kernel.binder.names])
        return kernel.describe(self.grid_with(variant), self.stream, passed)

    def launches(self, variant: Variant) -> list[Launch]:
        return [self.launch_with(variant)]

    def has_nothing_to_do(self, variant: Variant) -> bool:
        return 0 in self.grid_with(variant)


def _layout(leaf: ArrayKey, views: list[View]) -> str:
    axes = zip(*(view.shape for view in views), strict=True)
    shape = [symbolic.call(max, axis) if leaf.is_list else axis[0] for axis in axes]
    strides = zip(leaf.strides, leaf.stride_divisors, strict=True)
    is_aligned = leaf.address_divisor > 1 and all(
        known or divisor > 1 for known, divisor in strides
    )
    is_strided = bool(shape) and leaf.strides[-1] != 1
    return layout(shape, is_strided, is_aligned, len(views) * leaf.is_list)
