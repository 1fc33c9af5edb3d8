"""A kernel's parameters: what their annotations ask for, and how a call binds to them."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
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


def names_in(option: str, names: Any) -> tuple[str, ...]:
    """The parameters that an option names: one, or any iterable of them, which is read once."""
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise ArgumentError(f"`{option}` is {names!r}. Pass the names of parameters.")
    return found


class Binder:
    """Binds calls to the parameters that callers pass."""

    def __init__(
        self, kernel: str, passed: list[inspect.Parameter], tuned: Collection[str] = ()
    ) -> None:
        self.kernel, self.passed, self._tuned = kernel, passed, tuned
        self.names = tuple(parameter.name for parameter in passed)
        by_position = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in passed)
        self.arity = len(passed) if by_position else -1
        """A call of this many positional arguments needs no binding."""
        self._bind = _binder(passed)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return self._bind(*args, **kwargs)
        except TypeError as error:
            if given := [name for name in self._tuned if name in kwargs]:
                raise ArgumentError(
                    f"Argument `{given[0]}` is set by autotune. Leave it out, or use"
                    f" {self.kernel}.with_config(config)."
                ) from None
            names, cause = ", ".join(self.names), str(error).partition("() ")[2]
            raise ArgumentError(f"{self.kernel}({names}) {cause}.") from None


class Parameters:
    def __init__(self, function: Callable[..., Any], do_not_specialize: Collection[str]) -> None:
        self.kernel, self._function = function.__name__, function
        declared = inspect.signature(function).parameters
        self.names, self.do_not_specialize = tuple(declared), tuple(do_not_specialize)
        if unknown := set(do_not_specialize) - set(declared):
            raise ArgumentError(
                f"`do_not_specialize` names {sorted(unknown)}, which {self.kernel} does not have."
                f" Choose from {list(declared)}."
            )
        nodes = zip(declared, frontend.annotations(function), strict=True)
        self.rules = tuple(_rule(node, name not in do_not_specialize) for name, node in nodes)
        annotations = get_type_hints(function, include_extras=True)
        self.grids = {name for name in declared if _GRID in get_args(annotations.get(name))}
        self.binder = Binder(self.kernel, [p for n, p in declared.items() if n not in self.grids])

    @cached_property
    def without_hints(self) -> "Parameters":
        return Parameters(self._function, self.names)

    def only(self, names: Collection[str]) -> "Parameters":
        """For describing some of a call's arguments."""
        kept = copy.copy(self)
        rules = {n: rule for n, rule in zip(self.names, self.rules, strict=True) if n in names}
        kept.names, kept.rules, kept.grids = tuple(rules), tuple(rules.values()), set()
        return kept

    def with_grid(self, grid: tuple[int, int, int], passed: tuple[Any, ...]) -> tuple[Any, ...]:
        """One value for each parameter, in order."""
        given = iter(passed)
        return tuple([grid if name in self.grids else next(given) for name in self.names])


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
