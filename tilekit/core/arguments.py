"""Checks a launch's arguments, and derives its key and its flat list of run-time values."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import cuda.tile as ct
import numpy as np

from .. import arrays, symbolic
from ..arrays import ALIGNMENT, HOST, NOWHERE, View, any_bits, dtypes
from ..errors import ArgumentError
from ..support import caller
from .keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, Options, ScalarKey, Sizes
from .parameters import Parameters, Rule

_I32_MAX = 2**31 - 1
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


class Scalar(NamedTuple):
    dtype: str
    value: bool | int | float


class ArrayList(NamedTuple):
    name: str
    views: list[View]


class Arguments:
    def __init__(
        self,
        parameters: Parameters,
        options: Options,
        grid: tuple[int, int, int],
        args: tuple[Any, ...],
    ) -> None:
        self.values: list[View | ArrayList | Scalar] = []
        self.views: list[View] = []
        self._leaves: list[tuple[str, Leaf]] = []
        self._leaf_of: dict[View, int] = {}
        layout = tuple(map(self._add, parameters.names, parameters.rules, args))
        self.device = common_device(self.views)
        aliases = self._find_aliases()
        constant_grid = symbolic.concrete(grid) if parameters.grids else None
        self.key = CacheKey(
            parameters.kernel, constant_grid, layout, tuple(self._leaves), aliases, options
        )

    def require_storage(self) -> None:
        require_storage(self.views)

    def moved(self, copies: dict[View, View], device: int) -> "Arguments":
        """The same launch on copies of its arrays that keep their layout."""

        def move(value: View | ArrayList | Scalar) -> View | ArrayList | Scalar:
            if isinstance(value, ArrayList):
                return ArrayList(value.name, [copies[view] for view in value.views])
            return copies[value] if isinstance(value, View) else value

        result = copy.copy(self)
        result.values, result.views = list(map(move, self.values)), [copies[v] for v in self.views]
        result.device = device
        return result

    def _add(self, name: str, rule: Rule, value: Any) -> Aggregate | None:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, tuple):
            rules = rule.for_items(name, len(value))
            names = (f"{name}[{position}]" for position in range(len(value)))
            return Aggregate(tuple, tuple(map(self._add, names, rules, value)))
        leaf: Leaf
        if isinstance(value, int | float) and not isinstance(value, Enum):
            leaf = self._number(name, rule, value)
        elif isinstance(value, list) and not rule.constant:
            leaf = self._list(name, rule, value)
        elif not isinstance(value, type) and (view := arrays.describe(name, value)):
            leaf = self._arrays(rule, [view])
            self.values.append(view)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dataclass(name, rule, value)
        else:
            leaf = ConstantKey.of(_constant(name, value))
        self._leaves.append((name, leaf))
        return None

    def _dataclass(self, name: str, rule: Rule, value: Any) -> Aggregate:
        # Fields have no hints: stored keys say so, and would no longer match.
        bare = rule._replace(hints=False)
        items = []
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            is_number = isinstance(item, int | np.integer | tuple)
            items.append(self._add(f"{name}.{field.name}", bare if is_number else rule, item))
        return Aggregate(type(value), tuple(items))

    def _number(self, name: str, rule: Rule, value: float) -> Leaf:
        if value.__class__ not in (bool, int, float):
            value = int(value) if isinstance(value, int) else float(value)
        if rule.constant:
            return ConstantKey.of(symbolic.concrete(value))
        dtype, divisor = "bool_" if isinstance(value, bool) else "float32", 1
        if value.__class__ is int:
            bits = 64 if rule.scalar_int64 else 32
            if not -(1 << bits - 1) <= value < 1 << bits - 1:
                cure = "Pass it in an array" if bits == 64 else "Annotate it with ct.ScalarInt64"
                raise ArgumentError(f"Argument `{name}` is {value}, beyond int{bits}. {cure}.")
            dtype, divisor = f"int{bits}", ALIGNMENT if rule.hints and not value % ALIGNMENT else 1
        elif not fits_float32(value) and symbolic.call(math.isfinite, value):
            caller.warn(
                f"Argument `{name}` is {value}, which is infinite as the float32 that a kernel"
                " receives. Pass it in a float64 array, or as a ct.Constant."
            )
        self.values.append(Scalar(dtype, value))
        return ScalarKey(dtype, divisor)

    def _arrays(self, rule: Rule, views: list[View]) -> ArrayKey:
        if rule.constant:
            raise ArgumentError(
                f"Argument `{views[0].name}` is an array, and its parameter is a ct.Constant. Pass"
                " a number, or check the order of the arguments."
            )
        self.views += views
        self._leaf_of |= dict.fromkeys(views, len(self._leaves))
        return _array_key(rule, views)

    def _list(self, name: str, rule: Rule, items: list[Any]) -> ArrayKey:
        views = [
            view for i, item in enumerate(items) if (view := arrays.describe(f"{name}[{i}]", item))
        ]
        if not items or len(views) < len(items):
            raise ArgumentError(
                f"Argument `{name}` is a list, and a list must hold one or more arrays. For"
                f" numbers, pass np.asarray({name}) or a tuple."
            )
        self.values.append(ArrayList(name, views))
        return self._arrays(rule, views)._replace(is_list=True)

    def _find_aliases(self) -> tuple[tuple[str, ...], ...]:
        groups: list[set[int]] = []
        for views in arrays.aliases(self.views):
            members = [self._leaf_of[view] for view in views]
            for member in {member for member in members if members.count(member) > 1}:
                name, leaf = self._leaves[member]
                assert isinstance(leaf, ArrayKey)
                self._leaves[member] = name, leaf._replace(elements_overlap=True)
            # A list can link groups that do not touch each other.
            linked = [group for group in groups if not group.isdisjoint(members)]
            groups = [group for group in groups if group not in linked]
            groups.append(set(members).union(*linked))
        ordered = sorted(sorted(group) for group in groups if len(group) > 1)
        return tuple(tuple(self._leaves[member][0] for member in group) for group in ordered)


def fits_float32(number: Any) -> bool:
    return symbolic.is_between(-_FLOAT32_OVERFLOW, number, _FLOAT32_OVERFLOW)


def require_storage(views: Sequence[View]) -> None:
    for view in views:
        if view.device == NOWHERE:
            raise ArgumentError(
                f"Argument `{view.name}` is an ArraySpec, which has no storage. Pass a real array,"
                " or only warm up with it."
            )


def common_device(views: Sequence[View]) -> int:
    placed = {view.device: view for view in views if view.device != NOWHERE}
    if HOST in placed and all(view.device < 0 or view.is_on_host_too for view in views):
        return HOST
    if len(placed) > 1:
        places = (
            f"`{view.name}` is on {arrays.place_name(view.device)}" for view in placed.values()
        )
        raise ArgumentError(
            f"The arrays are on different devices: {' and '.join(places)}. Move them to one."
        )
    return next(iter(placed), NOWHERE)


def _constant(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | Enum | ct.DType):
        return symbolic.concrete(value)
    if dtype := dtypes.name_of(value):
        return getattr(ct, dtype)
    if "Multicast" in type(value).__name__:
        raise ArgumentError(f"Argument `{name}` is a multicast array. Launch it with ct.launch.")
    raise ArgumentError(
        f"Argument `{name}` is a {type(value).__name__}, which a kernel cannot take. Pass an array,"
        " a list of arrays, a number, a tuple, a frozen dataclass, a dtype, an enum, str or None."
    )


def _static(name: str, axes: tuple[int, ...], sizes: tuple[int, ...]) -> Sizes:
    if not axes:
        return (None,) * len(sizes)
    if not all(-len(sizes) <= axis < len(sizes) for axis in axes):
        raise ArgumentError(
            f"Argument `{name}` has rank {len(sizes)}, and its annotation names axes {axes}."
            " Make them agree."
        )
    return tuple(int(n) if {a, a - len(sizes)} & {*axes} else None for a, n in enumerate(sizes))


def _overlaps_itself(view: View) -> bool:
    axes, reach = list(zip(view.strides, view.shape, strict=True)), 0
    # In row-major order it is enough to see that each stride clears the axes inside it.
    for stride, extent in reversed(axes):
        if stride <= reach:
            break
        reach += (extent - 1) * stride
    else:
        return False
    reach = 0
    for stride, extent in sorted(axis for axis in axes if axis[1] > 1):
        if stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False


def _static_sizes(rule: Rule, view: View) -> tuple[Sizes, Sizes]:
    if not rule.index_int64 and any_bits(view.strides) | any_bits(view.shape) > _I32_MAX:
        raise ArgumentError(
            f"Argument `{view.name}` has shape {view.shape} and strides {view.strides}, beyond"
            " int32. Annotate its parameter with ct.IndexedWithInt64."
        )
    shape = _static(view.name, rule.static_shape, view.shape)
    if rule.static_strides:
        return shape, _static(view.name, rule.static_strides, view.strides)
    return shape, tuple([1 if stride == 1 else None for stride in view.strides])


def _array_key(rule: Rule, views: list[View]) -> ArrayKey:
    """What holds for one array, or for all those of a list."""
    first, sizes = views[0], [_static_sizes(rule, view) for view in views]
    shape, strides = sizes[0]
    for view, (own_shape, own_strides) in zip(views[1:], sizes[1:], strict=True):
        differs = (view.dtype, own_shape) != (first.dtype, shape)
        if differs or (rule.static_strides and own_strides != strides):
            raise ArgumentError(
                f"Argument `{view.name}` is {view.dtype}{list(view.shape)} and `{first.name}` is"
                f" {first.dtype}{list(first.shape)}. The arrays of a list must share their"
                " dtype, rank and static sizes."
            )
        strides = tuple(a if a == b else None for a, b in zip(strides, own_strides, strict=True))
    extent_divisors, stride_divisors, address_divisor = [1] * len(shape), [1] * len(shape), 1
    if rule.hints:
        divisor = ALIGNMENT // first.itemsize
        for axis, static in enumerate(strides):
            if static is None and not any_bits([view.strides[axis] for view in views]) % divisor:
                stride_divisors[axis] = divisor
        unit, *others = {_unit_axis(view) for view in views}
        if unit is not None and not others and shape[unit] is None:
            is_ragged = any_bits([view.shape[unit] for view in views]) % ALIGNMENT
            extent_divisors[unit] = 1 if is_ragged else ALIGNMENT
        if not any_bits([view.address for view in views if not view.is_own]) % ALIGNMENT:
            address_divisor = ALIGNMENT
    return ArrayKey(
        first.dtype,
        "int64" if rule.index_int64 else "int32",
        shape,
        strides,
        tuple(extent_divisors),
        tuple(stride_divisors),
        address_divisor,
        any(map(_overlaps_itself, views)),
    )


def _unit_axis(view: View) -> int | None:
    return next((a for a in reversed(range(len(view.strides))) if view.strides[a] == 1), None)
