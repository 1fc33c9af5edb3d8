"""A key as the signature that cuTile's front end compiles a function for."""

import dataclasses
import hashlib
import linecache
import re
from collections.abc import Callable, Iterator
from typing import Any

import cuda.tile as ct
from cuda.tile import compilation

from tilekit_reference import HIDDEN_FILE_PREFIX

from .keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, ScalarKey
from .parameters import Parameters


def symbol(key: CacheKey) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", key.kernel) + "_tilekit"


def _rebuild(
    key: CacheKey, leaf: Callable[[str, Leaf], Any], aggregate: Callable[[type, list[Any]], Any]
) -> list[Any]:
    """One result for each parameter, built from its leaves up."""
    leaves: Iterator[tuple[str, Leaf]] = iter(key._leaves)

    def build(node: Aggregate | None) -> Any:
        if node is None:
            return leaf(*next(leaves))
        return aggregate(node.type, [build(item) for item in node.items])

    return [build(node) for node in key._layout]


def signature(key: CacheKey) -> Any:
    def constraints(groups: tuple[tuple[str, ...], ...]) -> list[Any]:
        return _rebuild(
            key,
            lambda name, leaf: _constraint(leaf, [g[0] for g in groups if name in g]),
            lambda cls, items: (
                compilation.TupleConstraint(items)
                if cls is tuple
                else compilation.DataclassConstraint(cls, items)
            ),
        )

    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature(constraints(()), convention, symbol(key))
    # The constructor overlooks dataclass fields, and then refuses their partners' alias groups.
    object.__setattr__(signature, "parameters", tuple(constraints(key._aliases)))
    return signature


def _constraint(leaf: Leaf, alias_groups: list[str]) -> Any:
    if isinstance(leaf, ConstantKey):
        return compilation.ConstantConstraint(leaf.value)
    if not isinstance(leaf, ArrayKey):
        return compilation.ScalarConstraint(getattr(ct, leaf.dtype))
    array = compilation.ArrayConstraint(
        getattr(ct, leaf.dtype),
        len(leaf.shape),
        index_dtype=getattr(ct, leaf.index_dtype),
        stride_lower_bound_incl=0,
        alias_groups=alias_groups,
        may_alias_internally=leaf.overlaps_itself or leaf.elements_overlap,
        stride_constant=leaf.strides,
        shape_constant=leaf.shape,
        stride_divisible_by=leaf.stride_divisors,
        shape_divisible_by=leaf.extent_divisors,
        base_addr_divisible_by=leaf.address_divisor,
    )
    if not leaf.is_list:
        return array
    overlap = leaf.elements_overlap
    return compilation.ListConstraint(array, alias_groups=(), elements_may_alias=overlap)


def with_scalar_hints(
    function: Callable[..., Any], parameters: Parameters, key: CacheKey
) -> Callable[..., Any]:
    """A signature cannot say that a scalar is divisible, so a generated entry point does."""

    def hinted(name: str, leaf: Leaf) -> str:
        divisible = isinstance(leaf, ScalarKey) and leaf.divisor > 1
        return f"tilekit_assume({name}, {leaf[1]})" if divisible else name

    def joined(cls: type, items: list[str]) -> str | None:
        return (
            None
            if dataclasses.is_dataclass(cls) or None in items
            else f"({''.join(f'{i}, ' for i in items)})"
        )

    passed = [
        parameters.passing(name, expression or name)
        for name, expression in zip(parameters.names, _rebuild(key, hinted, joined), strict=True)
    ]
    source = (
        f"def entry({', '.join(parameters.names)}):\n    return tilekit_body({', '.join(passed)})\n"
    )
    file = f"{HIDDEN_FILE_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"tilekit_assume": ct.assume_divisible_by, "tilekit_body": function}
    exec(compile(source, file, "exec"), scope)
    scope["entry"].__annotations__ = parameters.annotations
    return scope["entry"]
