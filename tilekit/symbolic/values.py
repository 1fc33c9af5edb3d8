"""Symbols, which stand for a call's values while it is traced, and what code can do with them."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any, TypeVar, cast

from .traces import Node, Trace, active

F = TypeVar("F", bound=Callable[..., Any])
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%",
    "lshift": "<<", "or": "|",
}  # fmt: skip
_ARRAY_PROTOCOLS = "__dlpack__", "__cuda_array_interface__"
"""A dataclass that has one is not taken apart, since it may keep more than its fields."""
_NEUTRAL = {"+": 0, "-": 0, "|": 0, "*": 1, "//": 1}


class Symbol:
    """A number or an object. `isinstance` takes it for its example, and `type` does not.

    Testing it adds a guard. Whatever needs its very value, such as hashing or indexing, pins it:
    the trace then serves only that value, which is always right and at worst slow.
    """

    __slots__ = ("_example", "_node")
    __iter__ = None

    def __init__(self, node: Node, example: Any) -> None:
        self._node, self._example = node, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._example, name):
            assume(False, "{}({}, {})", hasattr, self, name)
        return compute(getattr(self._example, name), f"{{}}.{name}", self)

    def __getitem__(self, key: Any) -> Any:
        return compute(self._example[example_of(key)], "{}[{}]", self, key)

    def __call__(self, *args: Any) -> Any:
        return call(self, *args)

    def __bool__(self) -> bool:
        return assume(bool(self._example), "{}", self)

    def __neg__(self) -> Any:
        return compute(-self._example, "-{}", self)

    def __format__(self, spec: str) -> str:
        return format(concrete(self), spec)


def _pinning(function: Callable[[Any], Any]) -> Callable[[Symbol], Any]:
    return lambda symbol: function(_pin(symbol._node, symbol._example))


def _comparing(name: str, sign: str) -> Callable[[Symbol, Any], bool]:
    def compare(left: Symbol, right: Any) -> bool:
        holds = bool(getattr(operator, name)(left._example, example_of(right)))
        if isinstance(left, int) and type(right) is Symbol and left._node is right._node:
            return holds
        assume(holds, f"{{}} {sign} {{}}", left, right)
        if isinstance(left, int) and _is_fixed(right) and (sign, holds) in (("==", 1), ("!=", 0)):
            _trace().pinned.add(left._node)
        return holds

    return compare


def _calculating(name: str, sign: str, is_reflected: bool) -> Callable[[Symbol, Any], Any]:
    def calculate(own: Symbol, other: Any) -> Any:
        is_integer = isinstance(own, int) and isinstance(other, int)
        is_neutral = is_integer and _is_fixed(other) and example_of(other) == _NEUTRAL.get(sign)
        if is_neutral and (not is_reflected or sign in "+*|"):
            return own
        pair = (other, own) if is_reflected else (own, other)
        result = getattr(operator, f"__{name}__")(*map(example_of, pair))
        return result if all(map(_is_fixed, pair)) else compute(result, f"{{}} {sign} {{}}", *pair)

    return calculate


for _function in (int, float, str, repr, hash, operator.index):
    setattr(Symbol, f"__{_function.__name__}__", _pinning(_function))
for _name, _sign in _COMPARISONS.items():
    setattr(Symbol, f"__{_name}__", _comparing(_name, _sign))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__{_name}__", _calculating(_name, _sign, False))
    setattr(Symbol, f"__r{_name}__", _calculating(_name, _sign, True))


def _trace() -> Trace:
    trace = active.get()
    assert trace is not None, "A Symbol has outlived its trace."
    return trace


def _is_fixed(value: Any) -> bool:
    return type(value) is not Symbol or value._node in _trace().pinned


def _is_known_number(value: Any) -> bool:
    return isinstance(value, int | float) and _is_fixed(value)


def _parts(value: Any) -> dict[Any, Any] | None:
    """The items of a container that may hold Symbols."""
    if type(value) is Symbol:
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if type(value) is dict else None


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(parts.values())
    if type(value) is dict:
        return parts
    result = copy.copy(value)  # which runs none of the class's checks
    for name, part in parts.items():
        object.__setattr__(result, name, part)
    return result


def _mapped(function: Callable[[Symbol], Any], value: Any) -> Any:
    if type(value) is Symbol:
        return function(value)
    parts = _parts(value) or {}
    new = {name: _mapped(function, part) for name, part in parts.items()}
    return value if all(map(operator.is_, new.values(), parts.values())) else _rebuilt(value, new)


def example_of(value: Any) -> Any:
    """What it is in the call that is being traced. Nothing that a later call does may follow."""
    return _mapped(lambda symbol: symbol._example, value) if active.get() else value


def _as_passed(value: Any) -> Any:
    """As `example_of`, with the caller's own containers."""
    if origin := _trace().origins.get(id(value)):
        return origin[1]
    if type(value) in (tuple, dict) and example_of(value) is not value:
        return _rebuilt(value, {k: _as_passed(v) for k, v in (_parts(value) or {}).items()})
    return example_of(value)


def _pin(node: Node, value: Any) -> Any:
    trace = _trace()
    if node not in trace.pinned:
        is_unique = isinstance(value, bool | Enum | type) or type(value).__eq__ is object.__eq__
        test = "{} is not {}" if is_unique or value is None else "{} != {}"
        # As text, -0.0 differs from 0.0 and NaN equals itself.
        is_float = type(value) is float
        subject, due = (trace.node("{}.hex()", node), value.hex()) if is_float else (node, value)
        # Anything may come in the place of None or a flag, and must not become a key.
        sorts_calls = isinstance(value, Hashable) and not isinstance(value, bool | None)
        trace.guard(
            trace.node(test, subject, trace.constant(due)), subject if sorts_calls else None
        )
        trace.pinned.add(node)
    return value


def concrete(value: Any) -> Any:
    """The value with no Symbol in it. The trace serves no other from here on."""
    return _mapped(lambda s: _pin(s._node, s._example), value) if active.get() else value


def wrap(node: Node, value: Any, is_input: bool = False) -> Any:
    """What traced code gets for a value. Only an input may be of another type in a later call."""
    trace = _trace()
    if node.is_late:
        return Symbol(node, value)
    if isinstance(value, bool | None):
        return _pin(node, value)
    if is_input:
        _pin(trace.node("type({})", node), type(value))
    if isinstance(value, str | Enum | type):
        return _pin(node, value)
    is_array = not isinstance(value, tuple | list) and any(
        hasattr(value, n) for n in _ARRAY_PROTOCOLS
    )
    if is_array or type(value) is dict or (parts := _parts(value)) is None:
        return Symbol(node, value)
    if isinstance(value, tuple | list) and not hasattr(value, "_make"):
        _pin(trace.node("len({})", node), len(value))
        if isinstance(value, tuple) and not is_input and {*map(type, value)} <= {int}:
            trace.sizes[node] = None
    for name, part in parts.items():
        access = f"{{}}[{name}]" if type(name) is int else f"{{}}.{name}"
        parts[name] = wrap(trace.node(access, node), part, is_input)
    result = _rebuilt(value, parts)
    trace.origins[id(result)] = node, value, result
    return result


def mark_sizes(*numbers: Any) -> None:
    """Says that these numbers, like a shape, often come again."""
    for number in numbers:
        if type(number) is Symbol:
            _trace().sizes[number._node] = None


def node_of(value: Any) -> Node:
    """The expression that gives a value in a later call."""
    trace = _trace()
    if type(value) is Symbol:
        return trace.constant(value._example) if _is_fixed(value) else value._node
    if id(value) in trace.origins:
        return trace.origins[id(value)][0]
    if (parts := _parts(value)) is None or example_of(value) is value:
        return trace.constant(value)
    nodes, holes = list(map(node_of, parts.values())), "{}, " * len(parts)
    if type(value) is dict:
        return trace.node("{{" + "".join(f"{name!r}: {{}}, " for name in parts) + "}}", *nodes)
    if type(value) in (tuple, list):
        return trace.node(f"({holes})" if type(value) is tuple else f"[{holes}]", *nodes)
    return trace.node(f"{{}}({holes})", trace.constant(type(value)), *nodes)


def folded(number: Any) -> Any:
    """The plain number, if the trace has pinned it."""
    return example_of(number) if _is_fixed(number) else number


def varies(value: Any) -> bool:
    return type(value) is Symbol


def identity(number: Any) -> Any:
    """Something hashable that two numbers share only if they are the same in every call."""
    return repr(example_of(number)) if _is_fixed(number) else number._node


def compute(example: Any, template: str, *operands: Any) -> Any:
    """The value of some source, which changes nothing. In this call it is `example`."""
    if (trace := active.get()) is None:
        return example
    return wrap(trace.node(template, *map(node_of, operands)), example)


def assume(holds: bool, template: str, *operands: Any) -> bool:
    """Returns `holds`, which is the truth of some source in this call, and guards on it."""
    if (trace := active.get()) and not all(map(_is_known_number, operands)):
        condition = trace.node(template, *map(node_of, operands))
        trace.guard(trace.node("not {}", condition) if holds else condition)
    return holds


def is_between(low: float, number: float, high: float) -> bool:
    """`low < number < high` as one guard, so that a trace serves the numbers on both sides."""
    own = example_of((low, number, high))
    return assume(own[0] < own[1] < own[2], "{} < {} < {}", low, number, high)


def watch(counter: list[int]) -> None:
    """The trace is out of date once the counter has changed."""
    if trace := active.get():
        changed = trace.node("{}[0] != {}", trace.constant(counter), trace.constant(counter[0]))
        trace.watch(changed)


def effect(template: str, *operands: Any, example: Any = None) -> Any:
    """Adds a statement to the trace, and runs nothing. With an `example`, it has a value."""
    node = _trace().effect(template, list(map(node_of, operands)), is_statement=example is None)
    return Symbol(node, example)


def run(function: Callable[..., Any], *args: Any, example: Any = None) -> Any:
    """Calls a function that has an effect, or has the trace do so."""
    if not active.get():
        return function(*args)
    return effect("{}(" + "{}, " * len(args) + ")", function, *args, example=example)


def call(function: Any, *args: Any) -> Any:
    """Calls a function that changes nothing. A trace does not look inside, but calls it again."""
    if not active.get():
        return function(*args)
    own, *examples = _as_passed((function, *args))
    token = active.set(None)
    try:
        result = own(*examples)
    finally:
        active.reset(token)
    return compute(result, "{}(" + "{}, " * len(args) + ")", function, *args)


def opaque(function: F) -> F:
    """Decorates a function that is always reached through `call`."""

    @functools.wraps(function)
    def own(*args: Any) -> Any:
        return call(function, *args)

    return cast(F, own)
