"""The adapter for JAX, whose arrays are immutable and may still be being computed."""

import sys
from collections.abc import Sequence
from typing import Any

from .. import driver, symbolic
from ..errors import ArgumentError
from .dlpack import DLPack
from .view import View


class Jax(DLPack):
    read_only = "is a JAX array, which is immutable"

    def owns(self, array: Any) -> bool:
        return isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))

    @symbolic.opaque
    def describe(self, name: str, array: Any) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError(
                f"Argument `{name}` is a JAX tracer, which has no memory. Launch outside jax.jit."
            )
        view = self._export(name, array, None)  # given no stream, JAX waits for the array
        view.writable = False
        return view

    def before_use(self, views: Sequence[View], stream: int) -> None:
        pass

    def after_use(self, views: Sequence[View], stream: int) -> None:
        """JAX would reuse the memory in the order of its own stream."""
        driver.keep_alive(views[0].device, stream, views)
