"""A CacheKey as JSON. Reading checks it, since it may be edited, or older than its kernel."""

import dataclasses
from collections.abc import Iterator
from enum import Enum, Flag
from typing import Any

import cuda.tile as ct

from ..arrays import dtypes
from ..compiler import frontend
from ..core.identity import name_of
from ..core.keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, ScalarKey, details
from ..core.specialization import Family
from ..errors import TilekitError
from .names import find_type


def _encode_constant(leaf: ConstantKey) -> dict[str, Any]:
    if isinstance(leaf.token, Flag):
        return {"enum": name_of(leaf.type), "flags": leaf.token.value}
    if isinstance(leaf.token, Enum):
        return {"enum": name_of(leaf.type), "member": leaf.token.name}
    if isinstance(leaf.token, ct.DType):
        return {"dtype": str(leaf.token)}
    return {"float" if leaf.type is float else "value": leaf.token}


def _decode_constant(stored: dict[str, Any], family: Family) -> Any:
    if "enum" in stored:
        enum = find_type(stored["enum"], family)
        if "flags" in stored:
            return enum(stored["flags"])
        if not issubclass(enum, Flag):
            return enum[stored["member"]]
        # Version 1 wrote a combination of flags as "A|B", and none of them as null.
        members = stored["member"].split("|") if stored["member"] else ()
        return enum(sum(enum[member].value for member in members))
    if "dtype" in stored:
        _expect(isinstance(dtype := getattr(ct, stored["dtype"]), ct.DType), stored)
        return dtype
    if "float" in stored:
        return float.fromhex(stored["float"])
    _expect(isinstance(stored["value"], int | str | None), stored)
    return stored["value"]


def encode(key: CacheKey) -> dict[str, Any]:
    def leaf(name: str, leaf: Leaf) -> dict[str, Any]:
        if isinstance(leaf, ConstantKey):
            return {"name": name, "constant": _encode_constant(leaf)}
        return {"name": name, "array" if isinstance(leaf, ArrayKey) else "scalar": leaf._asdict()}

    def node(item: Aggregate | None) -> Any:
        return item and {"type": name_of(item.type), "items": list(map(node, item.items))}

    return {
        "kernel": key.kernel,
        "grid": key.grid,
        "layout": list(map(node, details(key).layout)),
        "leaves": [leaf(*pair) for pair in details(key).leaves],
        "aliases": details(key).aliases,
        "options": details(key).options,
    }


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def _expect(condition: object, stored: Any) -> None:
    if not condition:
        raise ValueError(f"{stored} is invalid")


def _decode_leaf(row: dict[str, Any], family: Family) -> Leaf:
    if "constant" in row:
        return ConstantKey.of(_decode_constant(row["constant"], family))
    if "scalar" in row:
        scalar = ScalarKey(**row["scalar"])
        _expect(scalar.dtype in ("bool_", "int32", "int64", "float32"), row)
        _expect(scalar.divisor in ((1, 16) if "int" in scalar.dtype else (1,)), row)
        return scalar
    array = ArrayKey(**{field: _tuples(value) for field, value in row["array"].items()})
    divisors = *array.extent_divisors, *array.stride_divisors, array.address_divisor
    by_axis = array.shape, array.strides, array.extent_divisors, array.stride_divisors
    _expect(array.dtype in dtypes.ITEMSIZES and array.index_dtype in ("int32", "int64"), row)
    _expect(len(set(map(len, by_axis))) == 1, row)
    _expect(all(type(divisor) is int and divisor > 0 for divisor in divisors), row)
    _expect(all(size is None or type(size) is int for size in array.shape + array.strides), row)
    flags = array.overlaps_itself, array.is_list, array.elements_overlap
    _expect(all(type(flag) is bool for flag in flags), row)
    return array


def _leaf_names(name: str, node: Aggregate | None) -> Iterator[str]:
    if node is None:
        yield name
        return
    if node.type is tuple:
        names = [f"{name}[{position}]" for position in range(len(node.items))]
    else:
        names = [f"{name}.{field.name}" for field in dataclasses.fields(node.type)]
    for inner, item in zip(names, (*node.items, *[None] * len(names)), strict=False):
        yield from _leaf_names(inner, item)


def decode(stored: dict[str, Any], family: Family) -> CacheKey:
    def node(item: Any) -> Aggregate | None:
        if item is None:
            return None
        return Aggregate(find_type(item["type"], family), tuple(map(node, item["items"])))

    key = CacheKey(
        stored["kernel"],
        _tuples(stored["grid"]),
        tuple(map(node, stored["layout"])),
        tuple((row["name"], _decode_leaf(row, family)) for row in stored["leaves"]),
        _tuples(stored["aliases"]),
        frontend.freeze_options(family.function, frontend.thaw_options(_tuples(stored["options"]))),
    )
    hash(key)
    parameters, then = family.parameters, [name for name, _ in details(key).leaves]
    layout = zip(
        parameters.names, (*details(key).layout, *[None] * len(parameters.names)), strict=False
    )
    now = [leaf for name, item in layout for leaf in _leaf_names(name, item)]
    if then != now or len(details(key).layout) != len(parameters.names):
        raise TilekitError(
            f"It was saved for parameters ({', '.join(then)}), and the kernel now has"
            f" ({', '.join(now)}). Save the manifest again."
        )
    _expect(key.kernel == parameters.kernel, key.kernel)
    _expect((key.grid is not None) == bool(parameters.grids), key.grid)
    _expect(
        {name for group in details(key).aliases for name in group} <= set(key.strides),
        details(key).aliases,
    )
    return key
