"""A kernel's parameters: what their annotations ask for, and how a call binds to them."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import cuda.tile as ct

from .errors import ArgumentError

_GRID = "filled in by tilekit"
ConstantGrid = Annotated[tuple[int, int, int], ct.ConstantAnnotation(), _GRID]
"""Annotates a parameter that callers leave out and that receives the grid, as a constant."""

_INT64_SCALAR = get_args(ct.ScalarInt64)[1]


class Rule(NamedTuple):
    """How one parameter, or one item of a tuple parameter, enters the key."""

    constant: bool = False
    hints: bool = True
    int64: bool = False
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


def _rule(annotation: Any, rule: Rule) -> Rule:
    if get_origin(annotation) is Annotated:
        annotation, *marks = get_args(annotation)
        for mark in marks:
            mark = mark.element if isinstance(mark, ct.ListAnnotation) else mark
            if isinstance(mark, ct.ConstantAnnotation):
                rule = rule._replace(constant=True)
            elif isinstance(mark, type(_INT64_SCALAR)):
                rule = rule._replace(int64=mark.dtype == ct.int64)
            elif isinstance(mark, ct.ArrayAnnotation):
                rule = rule._replace(
                    int64=mark.index_dtype == ct.int64,
                    static_shape=mark.static_shape_dims,
                    static_strides=mark.static_stride_dims,
                )
    if get_origin(annotation) is not tuple:
        return rule
    items = get_args(annotation)
    rules = tuple(_rule(item, rule) for item in items if item is not ...)
    return rule._replace(items=rules, repeats=... in items)


class _Default(str):
    def __repr__(self) -> str:
        return f"defaults_[{str(self)!r}]"


class Parameters:
    def __init__(self, function: Callable[..., Any], do_not_specialize: Collection[str]) -> None:
        self.kernel = function.__name__
        declared = inspect.signature(function).parameters
        self.annotations = get_type_hints(function, include_extras=True)
        self.names = tuple(declared)
        self._keyword_only = {name for name, p in declared.items() if p.kind is p.KEYWORD_ONLY}
        if unknown := set(do_not_specialize) - set(declared):
            raise ArgumentError(
                f"`do_not_specialize` names {sorted(unknown)}, which {self.kernel} does not have."
                f" Choose from {list(declared)}."
            )
        self.rules = tuple(
            _rule(self.annotations.get(name), Rule(hints=name not in do_not_specialize))
            for name in declared
        )
        self.grids = {n for n in declared if _GRID in get_args(self.annotations.get(n))}
        passed = [parameter for name, parameter in declared.items() if name not in self.grids]
        self._signature = inspect.Signature(passed)
        self.defaults = {p.name: p.default for p in passed if p.default is not p.empty}
        # Python binds a call far faster than inspect does.
        values = "".join(f"{'grid_' if name in self.grids else name}, " for name in declared)
        source = f"lambda grid_: lambda {self.bare_signature()}: ({values})"
        self._binder = eval(source, {"defaults_": self.defaults})

    def passing(self, name: str, expression: str) -> str:
        """Source text that passes an expression for a parameter."""
        return f"{name}={expression}" if name in self._keyword_only else expression

    def bare_signature(self) -> str:
        """Source text for the parameters that callers pass. It reads defaults from `defaults_`."""
        bare = [
            p.replace(
                annotation=p.empty, default=p.empty if p.default is p.empty else _Default(name)
            )
            for name, p in self._signature.parameters.items()
        ]
        return str(inspect.Signature(bare))[1:-1]

    def bind(
        self, grid: tuple[int, int, int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """One value for each parameter, in order."""
        try:
            return self._binder(grid)(*args, **kwargs)
        except TypeError as error:
            names, cause = ", ".join(self._signature.parameters), str(error).partition("() ")[2]
            raise ArgumentError(f"{self.kernel}({names}) {cause}.") from None
