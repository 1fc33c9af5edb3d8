"""CacheKey: everything that compiled code depends on, in a form that can be read and compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..compiler.frontend import Options

Sizes = tuple[int | None, ...]


class ConstantKey(NamedTuple):
    """The type tells 1 from True. A float is held as hex, which tells 0.0 from -0.0."""

    type: type
    token: Any

    @classmethod
    def of(cls, value: Any) -> "ConstantKey":
        return cls(type(value), value.hex() if type(value) is float else value)

    @property
    def value(self) -> Any:
        return float.fromhex(self.token) if self.type is float else self.token

    def facts(self) -> dict[str, str]:
        return {"kind": "a constant", "value": repr(self.value)}

    def admits(self, other: "ConstantKey") -> bool:
        return self == other


class ScalarKey(NamedTuple):
    dtype: str
    divisor: int

    def facts(self) -> dict[str, str]:
        return {"kind": "a scalar", "dtype": self.dtype, "value": _multiple(self.divisor)}

    def admits(self, other: "ScalarKey") -> bool:
        return self.dtype == other.dtype and other.divisor % self.divisor == 0


class ArrayKey(NamedTuple):
    """An array, or what the arrays of a list have in common. None stands for a dynamic size."""

    dtype: str
    index_dtype: str
    shape: Sizes
    strides: Sizes
    extent_divisors: tuple[int, ...]
    stride_divisors: tuple[int, ...]
    address_divisor: int
    overlaps_itself: bool
    is_list: bool = False
    elements_overlap: bool = False

    def facts(self) -> dict[str, str]:
        facts = {
            "kind": "a list of arrays" if self.is_list else "an array",
            "dtype": self.dtype,
            "rank": str(len(self.shape)),
            "index dtype": self.index_dtype,
            "base address": _multiple(self.address_divisor, " bytes"),
            "layout": "self-overlapping" if self.overlaps_itself else "free of self-overlap",
            "list": "overlapping arrays" if self.elements_overlap else "disjoint arrays",
        }
        for what, sizes, divisors in self.sizes():
            for axis, (size, divisor) in enumerate(zip(sizes, divisors, strict=True)):
                facts[f"{what} of axis {axis}"] = _multiple(divisor) if size is None else str(size)
        return facts

    def sizes(self) -> Iterator[tuple[str, Sizes, tuple[int, ...]]]:
        yield "length", self.shape, self.extent_divisors
        yield "stride", self.strides, self.stride_divisors

    def admits(self, other: "ArrayKey") -> bool:
        def identity(key: ArrayKey) -> tuple[Any, ...]:
            return key.dtype, key.index_dtype, len(key.shape), key.is_list

        return (
            identity(self) == identity(other)
            and other.address_divisor % self.address_divisor == 0
            and self.overlaps_itself >= other.overlaps_itself
            and self.elements_overlap >= other.elements_overlap
            and all(
                size in (None, actual) and (known if actual is None else actual) % divisor == 0
                for mine, theirs in zip(self.sizes(), other.sizes(), strict=True)
                for size, divisor, actual, known in zip(*mine[1:], *theirs[1:], strict=True)
            )
        )


class Aggregate(NamedTuple):
    """A tuple or dataclass. Each item is an Aggregate, or None for the next leaf."""

    type: type
    items: tuple[Any, ...]


Leaf = ConstantKey | ScalarKey | ArrayKey


def _multiple(divisor: int, unit: str = "") -> str:
    return f"a multiple of {divisor}{unit}" if divisor > 1 else "not known to be divisible"


@dataclass(frozen=True, slots=True, repr=False)
class CacheKey:
    """The key of one specialization. The same arguments give the same key on both backends."""

    kernel: str
    grid: tuple[int, int, int] | None
    """None unless the kernel has a ConstantGrid parameter."""
    _layout: tuple[Aggregate | None, ...]
    _leaves: tuple[tuple[str, Leaf], ...]
    _aliases: tuple[tuple[str, ...], ...]
    _options: Options

    @property
    def constants(self) -> dict[str, Any]:
        return {name: leaf.value for name, leaf in leaves_of(self, ConstantKey)}

    @property
    def dtypes(self) -> dict[str, str]:
        return {n: leaf.dtype for n, leaf in self._leaves if not isinstance(leaf, ConstantKey)}

    @property
    def strides(self) -> dict[str, dict[str, Any]]:
        """For each array: its constant strides (None where dynamic) and what it overlaps."""
        return {
            name: {
                "constant": leaf.strides,
                "overlaps_itself": leaf.overlaps_itself or leaf.elements_overlap,
                "overlaps": self._partners(name),
            }
            for name, leaf in leaves_of(self, ArrayKey)
        }

    @property
    def divisibility(self) -> dict[str, Any]:
        """A divisor for each integer scalar; for each array, those of its address and sizes."""
        result: dict[str, Any] = {}
        for name, leaf in self._leaves:
            if isinstance(leaf, ArrayKey):
                result[name] = {
                    "address": leaf.address_divisor,
                    "shape": leaf.extent_divisors,
                    "strides": leaf.stride_divisors,
                }
            elif isinstance(leaf, ScalarKey) and leaf.dtype.startswith("int"):
                result[name] = leaf.divisor
        return result

    @property
    def options(self) -> dict[str, Any]:
        return {name: dict(v) if isinstance(v, tuple) else v for name, v in self._options}

    def _partners(self, name: str) -> tuple[str, ...]:
        return tuple(n for group in self._aliases if name in group for n in group if n != name)

    def _facts(self) -> dict[str, dict[str, str]]:
        facts = {f"`{name}`": leaf.facts() for name, leaf in self._leaves}
        for name, _ in leaves_of(self, ArrayKey):
            partners = ", ".join(f"`{partner}`" for partner in self._partners(name))
            facts[f"`{name}`"]["overlap"] = f"with {partners or 'no other argument'}"
        facts["launch"] = {"kernel": self.kernel, "grid": str(self.grid)}
        facts["options"] = {name: str(value) for name, value in self.options.items()}
        return facts

    def diff(self, other: "CacheKey") -> str:
        """What changes from this key to `other`, one line each. Empty if they are equal."""
        before, after, lines = self._facts(), other._facts(), []
        for subject in before | after:
            if subject not in before or subject not in after:
                lines.append(f"{subject}: {'added' if subject in after else 'removed'}")
                continue
            old, new = before[subject], after[subject]
            changed = [fact for fact in old | new if old.get(fact) != new.get(fact)]
            # These two change the meaning of every other fact.
            changed = [fact for fact in changed if fact in ("kind", "rank")][:1] or changed
            lines += [
                f"{subject}: {fact} was {old.get(fact, 'unset')}, is now {new.get(fact, 'unset')}"
                for fact in changed
            ]
        if not lines and self != other:
            lines.append("the type of a tuple, dataclass or constant changed")
        return "\n".join(lines)

    def __repr__(self) -> str:
        parts = [f"{name}={_brief(leaf)}" for name, leaf in self._leaves]
        parts += [f"overlap({', '.join(group)})" for group in self._aliases]
        parts += [f"{name}={value}" for name, value in self.options.items()]
        return f"CacheKey({self.kernel}: {', '.join(parts)})"


class Details(NamedTuple):
    """The fields of a CacheKey that are not public."""

    layout: tuple[Aggregate | None, ...]
    leaves: tuple[tuple[str, Leaf], ...]
    aliases: tuple[tuple[str, ...], ...]
    options: Options


def details(key: CacheKey) -> Details:
    return Details(key._layout, key._leaves, key._aliases, key._options)


def leaves_of(key: CacheKey, kind: type) -> Iterator[tuple[str, Any]]:
    return ((name, leaf) for name, leaf in key._leaves if isinstance(leaf, kind))


def admits(key: CacheKey, other: CacheKey) -> bool:
    """Whether code compiled for `key` is right for arguments that have the other."""

    def frame(own: CacheKey) -> tuple[Any, ...]:
        return own.grid, own._layout, own._options, [(n, type(leaf)) for n, leaf in own._leaves]

    pairs: Iterator[Any] = zip(key._leaves, other._leaves, strict=True)
    return (
        frame(key) == frame(other)
        and all(mine.admits(theirs) for (_, mine), (_, theirs) in pairs)
        and all(any({*inner} <= {*outer} for outer in key._aliases) for inner in other._aliases)
    )


def _brief(leaf: Leaf) -> str:
    """Such as float32[?, 16n] strides [4n, 1] @16, where `16n` is a multiple of 16."""
    if isinstance(leaf, ConstantKey):
        return repr(leaf.value)
    if isinstance(leaf, ScalarKey):
        return leaf.dtype + (f"({leaf.divisor}n)" if leaf.divisor > 1 else "")
    shape, strides = (
        ", ".join(
            str(size) if size is not None else f"{divisor}n" if divisor > 1 else "?"
            for size, divisor in zip(sizes, divisors, strict=True)
        )
        for _, sizes, divisors in leaf.sizes()
    )
    text = f"{leaf.dtype}[{shape}] strides [{strides}] @{leaf.address_divisor}"
    text += " self-overlapping" * (leaf.overlaps_itself or leaf.elements_overlap)
    return f"list({text})" if leaf.is_list else text
