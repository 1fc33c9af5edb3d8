"""A key as the signature that cuTile's front end compiles a function for."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import cuda.tile as ct
from cuda.tile import compilation

from ..compiler import frontend
from .keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, details


def symbol(key: CacheKey) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", key.kernel) + "_tilekit"


def rebuild(
    key: CacheKey, leaf: Callable[[str, Leaf], Any], aggregate: Callable[[type, list[Any]], Any]
) -> list[Any]:
    """One result for each parameter, built from its leaves up."""
    leaves: Iterator[tuple[str, Leaf]] = iter(details(key).leaves)

    def build(node: Aggregate | None) -> Any:
        if node is None:
            return leaf(*next(leaves))
        return aggregate(node.type, [build(item) for item in node.items])

    return [build(node) for node in details(key).layout]


def signature(key: CacheKey) -> Any:
    def constraints(groups: tuple[tuple[str, ...], ...]) -> list[Any]:
        return rebuild(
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
    object.__setattr__(signature, "parameters", tuple(constraints(details(key).aliases)))
    return signature


def _constraint(leaf: Leaf, alias_groups: list[str]) -> Any:
    if isinstance(leaf, ConstantKey):
        return compilation.ConstantConstraint(leaf.value)
    if not isinstance(leaf, ArrayKey):
        return frontend.DivisibleScalar(getattr(ct, leaf.dtype), leaf.divisor)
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
