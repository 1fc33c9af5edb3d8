"""A kernel's parameters: what their annotations ask for, and how a call binds to them."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import cuda.tile as ct

from ..compiler import frontend
from ..errors import ArgumentError

_GRID = "filled in by tilekit"
ConstantGrid = Annotated[tuple[int, int, int], ct.ConstantAnnotation(), _GRID]
"""Annotates a parameter that callers leave out and that receives the grid, as a constant."""


class Rule(NamedTuple):
    """How one parameter, or one item of a tuple parameter, enters the key."""

    constant: bool = False
    hints: bool = True
    scalar_int64: bool = False
    index_int64: bool = False
    static_shape: tuple[int, ...] = ()
    static_strides: tuple[int, ...] = ()
    items: "tuple[Rule, ...] | None" = None
    repeats: bool = False

    def for_items(self, name: str, count: int) -> "tuple[Rule, ...]":
        if self.items is None:
            return (self,) * count
        if not self.repeats and len(self.items) != count:
            raise ArgumentError(
                f"Argument `{name}` is a tuple of length {count}, and its annotation has length"
                f" {len(self.items)}. Make them agree."
            )
        return self.items * count if self.repeats else self.items


def _rule(node: Any, hints: bool) -> Rule:
    """From cuTile's own reading of an annotation, so that it reaches no further than there."""
    if node.KIND != "leaf":
        repeats = node.KIND == "homogeneous_tuple"
        items = tuple(_rule(item, hints) for item in ([node.each] if repeats else node.items))
        return Rule(hints=hints, items=items, repeats=repeats)
    array = (node.list.element if node.list else node.array) or ct.ArrayAnnotation()
    return Rule(
        node.constant,
        hints,
        scalar_int64=bool(node.scalar and node.scalar.dtype == ct.int64),
        index_int64=array.index_dtype == ct.int64,
        static_shape=array.static_shape_dims,
        static_strides=array.static_stride_dims,
    )


class Parameters:
    def __init__(self, function: Callable[..., Any], do_not_specialize: Collection[str]) -> None:
        self.kernel = function.__name__
        declared = inspect.signature(function).parameters
        annotations = get_type_hints(function, include_extras=True)
        self.names, self.do_not_specialize = tuple(declared), tuple(do_not_specialize)
        self._keyword_only = {name for name, p in declared.items() if p.kind is p.KEYWORD_ONLY}
        if unknown := set(do_not_specialize) - set(declared):
            raise ArgumentError(
                f"`do_not_specialize` names {sorted(unknown)}, which {self.kernel} does not have."
                f" Choose from {list(declared)}."
            )
        nodes = zip(declared, frontend.annotations(function), strict=True)
        self.rules = tuple(_rule(node, name not in do_not_specialize) for name, node in nodes)
        self.grids = {n for n in declared if _GRID in get_args(annotations.get(n))}
        passed = [parameter for name, parameter in declared.items() if name not in self.grids]
        self._signature = inspect.Signature(passed)
        by_position = len(passed) == len(declared) and not self._keyword_only
        self.arity = len(passed) if by_position else -1
        """A call of this many positional arguments needs no binding."""
        self._binder = _binder(passed)
        self.binder = _unbindable if self.grids else self._binder
        """Faster than `bind`. Where it raises TypeError, `bind` must be called."""

    def bind(
        self, grid: tuple[int, int, int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """One value for each parameter, in order."""
        try:
            values = self._binder(*args, **kwargs)
        except TypeError as error:
            names, cause = ", ".join(self._signature.parameters), str(error).partition("() ")[2]
            raise ArgumentError(f"{self.kernel}({names}) {cause}.") from None
        if not self.grids:
            return values
        passed = iter(values)
        return tuple(grid if name in self.grids else next(passed) for name in self.names)


def _unbindable(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    raise TypeError


def _binder(parameters: list[inspect.Parameter]) -> Callable[..., tuple[Any, ...]]:
    """A function of these parameters that returns them. Python binds far faster than inspect."""
    bare = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in parameters
    ]
    values = "".join(f"{parameter.name}, " for parameter in parameters)
    binder = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({values})")
    optional = [parameter for parameter in parameters if parameter.default is not parameter.empty]
    binder.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    binder.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
    return binder
