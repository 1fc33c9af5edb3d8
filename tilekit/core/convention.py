"""cuTile's calling convention: the flat parameters that compiled code receives."""

from collections.abc import Collection, Iterable

from ..arrays import View
from ..errors import ArgumentError
from .arguments import Arguments, ArrayList, Scalar

Parameter = View | ArrayList | Scalar | int
"""An array's address, the address of a list's table, a scalar, or a size."""


def flatten(values: Iterable[View | ArrayList | Scalar]) -> list[Parameter]:
    parameters: list[Parameter] = []
    for value in values:
        if isinstance(value, View):
            parameters += (value, *value.shape, *value.strides)
        elif isinstance(value, ArrayList):
            parameters += (value, len(value.views))
        else:
            parameters.append(value)
    return parameters


def table(arrays: ArrayList) -> list[list[Parameter]]:
    """One row of 64-bit words for each array of a list."""
    return [flatten([view]) for view in arrays.views]


def arrays_at(arguments: Arguments, positions: Collection[int]) -> list[View]:
    """The arrays behind some of the flat parameters."""
    views: list[View] = []
    for position, parameter in enumerate(flatten(arguments.values)):
        if position in positions and isinstance(parameter, View | ArrayList):
            views += parameter.views if isinstance(parameter, ArrayList) else [parameter]
    return views


def outputs(arguments: Arguments, written: Collection[int]) -> list[View]:
    """The arrays behind the written parameters. They must be writable."""
    views = arrays_at(arguments, written)
    for view in views:
        if not view.writable:
            raise ArgumentError(
                f"Argument `{view.name}` {view.library.read_only}, and kernel"
                f" {arguments.key.kernel} stores to it. Pass a writable array, such as a copy."
            )
    return [view for view in views if view.span]
