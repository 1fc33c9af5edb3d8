"""A call of the matmul or of the layer, before it is checked."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...arrays import View
from ...ops.operation import Operation
from ...ops.plan import Spec
from ...ops.running import Request
from .. import formats
from ..activation import Activation
from ..common.checks import HALF_FLOATS
from ..formats import FORMATS, Dense, Stack, format_of
from .routing import Routes, views_of

LAYER, TOKEN_ROWS, ROUTED_ROWS = "layer", "token_rows", "routed_rows"


class Operands(NamedTuple):
    """Either stack of weights may be of any format. A matmul has no second one."""

    input: Any
    weights: Any
    bias: Any
    route_weights: Any
    down_weights: Any = None
    down_bias: Any = None

    def flattened(self) -> tuple[tuple[str, str], tuple[Any, ...]]:
        """For torch, which takes only tensors: the names of the two formats, and ten arrays.

        They are these six, with values for stacks; both stacks' scales; then both stacks' others.
        """
        own, down = format_of(self.weights), format_of(self.down_weights)
        a = (*own.arrays_of(self.weights), None, None)
        b = (*down.arrays_of(self.down_weights), None, None)
        six = self.input, a[0], self.bias, self.route_weights, b[0], self.down_bias
        return (own.name, down.name), (*six, a[1], b[1], a[2], b[2])

    @staticmethod
    def unflattened(names: Sequence[str], arrays: Sequence[Any]) -> "Operands":
        x, values, bias, route_weights, down_values, down_bias, *scales = arrays
        own, down = (Dense if scales[i] is None else FORMATS[names[i]] for i in (0, 1))
        weights = own.from_arrays([values, *scales[::2]])
        down_weights = down.from_arrays([down_values, *scales[1::2]])
        return Operands(x, weights, bias, route_weights, down_weights, down_bias)

    def arrays(self) -> Iterator[Any]:
        """A generator, since most calls never ask."""
        yield from self.flattened()[1]


NAMES = {
    LAYER: Operands(
        "input", "gate_up_weights", "gate_up_bias", "route_weights", "down_weights", "down_bias"
    ),
    **dict.fromkeys(
        (TOKEN_ROWS, ROUTED_ROWS),
        Operands("input", "expert_weights", "bias", "route_weights", "", ""),
    ),
}
"""The operands of each kind of call, as its caller knows them."""


class Call(NamedTuple):
    kind: str
    operands: Operands
    routes: Routes
    allow_large_weights: bool
    activation: Activation
    """A matmul ignores it."""

    def named_arrays(self) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        for name, operand in zip(NAMES[self.kind], self.operands, strict=True):
            format = format_of(operand)
            found += zip(format.names_for(name), format.arrays_of(operand), strict=True)
        return found

    def stack(self, field: str, dtypes: tuple[str, ...] = HALF_FLOATS) -> tuple[Stack, list[View]]:
        name, weights = getattr(NAMES[self.kind], field), getattr(self.operands, field)
        return formats.checked(name, weights, self.routes.experts, self.allow_large_weights, dtypes)

    def request(self, operation: Operation, views: list[View]) -> Request:
        routes = self.routes
        return Request(operation, routes.tokens, views, views_of(routes.tables), routes.home)


def row_dtypes(*stacks: Stack) -> tuple[str, ...]:
    """Those that the input may have. Only dense weights fix it."""
    dense = (stack.values.dtype for stack in stacks if stack.format_name == Dense.name)
    return tuple(dense)[:1] or HALF_FLOATS


def bias_spec(view: View | None) -> Spec | None:
    """No kernel depends on the alignment of a bias."""
    return Spec(view.shape, view.dtype) if view else None


def out_spec(given: list[View], width: int, dtype: str) -> Spec:
    return Spec.of(given[0], batched=True) if given else Spec((None, width), dtype)
