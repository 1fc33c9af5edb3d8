"""Checks a launch's arguments, and derives its key and its flat list of run-time values."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import cuda.tile as ct
import numpy as np

from .. import arrays
from ..arrays import HOST, NOWHERE, View, dtypes
from ..errors import ArgumentError
from ..support import caller
from .keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, Options, ScalarKey, Sizes
from .parameters import Parameters, Rule

ALIGNMENT = 16
"""Addresses and strides are tested for this many bytes; lengths and scalars for this many."""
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
        constant_grid = grid if parameters.grids else None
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
            leaf = self._array(rule, view)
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
        if not isinstance(value, bool):
            value = int(value) if isinstance(value, int) else float(value)
        if rule.constant:
            return ConstantKey.of(value)
        dtype, divisor = "bool_" if isinstance(value, bool) else "float32", 1
        if type(value) is int:
            bits = 64 if rule.scalar_int64 else 32
            if not -(1 << bits - 1) <= value < 1 << bits - 1:
                cure = "Pass it in an array" if bits == 64 else "Annotate it with ct.ScalarInt64"
                raise ArgumentError(f"Argument `{name}` is {value}, beyond int{bits}. {cure}.")
            dtype, divisor = f"int{bits}", ALIGNMENT if rule.hints and not value % ALIGNMENT else 1
        elif _FLOAT32_OVERFLOW <= abs(value) < math.inf:
            caller.warn(
                f"Argument `{name}` is {value}, which is infinite as the float32 that a kernel"
                " receives. Pass it in a float64 array, or as a ct.Constant."
            )
        self.values.append(Scalar(dtype, value))
        return ScalarKey(dtype, divisor)

    def _array(self, rule: Rule, view: View) -> ArrayKey:
        if rule.constant:
            raise ArgumentError(
                f"Argument `{view.name}` is an array, and its parameter is a ct.Constant. Pass a"
                " number, or check the order of the arguments."
            )
        self.views.append(view)
        aligned = not view.address % ALIGNMENT
        self._leaf_of[view] = len(self._leaves)
        return _array_key(rule, view.name, view.dtype, view.shape, view.strides, aligned)

    def _list(self, name: str, rule: Rule, items: list[Any]) -> ArrayKey:
        views = [
            view for i, item in enumerate(items) if (view := arrays.describe(f"{name}[{i}]", item))
        ]
        if not items or len(views) < len(items):
            raise ArgumentError(
                f"Argument `{name}` is a list, and a list must hold one or more arrays. For"
                f" numbers, pass np.asarray({name}) or a tuple."
            )
        keys = [self._array(rule, view) for view in views]
        self.values.append(ArrayList(name, views))
        return _common_key(rule, views, keys)

    def _find_aliases(self) -> tuple[tuple[str, ...], ...]:
        groups: list[set[int]] = []
        for views in arrays.overlapping(self.views):
            if len(views) == 1:
                continue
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
        return value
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
    return tuple(size if {a, a - len(sizes)} & {*axes} else None for a, size in enumerate(sizes))


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1:
            if stride <= reach:
                return True
            reach += (extent - 1) * stride
    return False


@lru_cache(4096)
def _array_key(
    rule: Rule,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    aligned: bool,
) -> ArrayKey:
    if not rule.index_int64 and max((0, *shape, *strides)) > _I32_MAX:
        raise ArgumentError(
            f"Argument `{name}` has shape {shape} and strides {strides}, beyond int32."
            " Annotate its parameter with ct.IndexedWithInt64."
        )
    static_shape = _static(name, rule.static_shape, shape)
    if rule.static_strides:
        static_strides = _static(name, rule.static_strides, strides)
    else:
        static_strides = tuple([1 if stride == 1 else None for stride in strides])
    extent_divisors, stride_divisors = [1] * len(shape), [1] * len(shape)
    if rule.hints:
        divisor, unit_axis = ALIGNMENT // dtypes.ITEMSIZES[dtype], None
        for axis, stride in enumerate(strides):
            unit_axis = axis if stride == 1 else unit_axis
            if static_strides[axis] is None and not stride % divisor:
                stride_divisors[axis] = divisor
        if unit_axis is not None and static_shape[unit_axis] is None:
            extent_divisors[unit_axis] = 1 if shape[unit_axis] % ALIGNMENT else ALIGNMENT
    return ArrayKey(
        dtype,
        "int64" if rule.index_int64 else "int32",
        static_shape,
        static_strides,
        tuple(extent_divisors),
        tuple(stride_divisors),
        ALIGNMENT if rule.hints and aligned else 1,
        _overlaps_itself(shape, strides),
    )


def _common_key(rule: Rule, views: list[View], keys: list[ArrayKey]) -> ArrayKey:
    def required(key: ArrayKey) -> tuple[Any, ...]:
        return key.dtype, key.shape, key.strides if rule.static_strides else None

    for view, key in zip(views, keys, strict=True):
        if required(key) != required(keys[0]):
            raise ArgumentError(
                f"Argument `{view.name}` is {view.dtype}{list(view.shape)} and `{views[0].name}` is"
                f" {views[0].dtype}{list(views[0].shape)}. The arrays of a list must share their"
                " dtype, rank and static sizes."
            )

    def by_axis(field: str) -> Any:
        return zip(*(getattr(key, field) for key in keys), strict=True)

    return keys[0]._replace(
        strides=tuple(axis[0] if len(set(axis)) == 1 else None for axis in by_axis("strides")),
        extent_divisors=tuple(math.gcd(*axis) for axis in by_axis("extent_divisors")),
        stride_divisors=tuple(math.gcd(*axis) for axis in by_axis("stride_divisors")),
        address_divisor=min(key.address_divisor for key in keys),
        overlaps_itself=any(key.overlaps_itself for key in keys),
        is_list=True,
    )
