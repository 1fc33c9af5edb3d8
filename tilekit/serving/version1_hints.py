"""Version 1 bundles compiled a kernel with a scalar hint as the helper of a generated entry point.

Their fingerprints cover that entry point, so it is made again here, and never compiled. It changed
the program of a kernel with an early return, whose loads were then hoisted above their guards.
"""

import dataclasses
import hashlib
import inspect
import linecache
import typing
from typing import Any

import cuda.tile as ct

from tilekit_reference.ir.bytecode import decode

from ..core.keys import CacheKey, Leaf, ScalarKey, details
from ..core.signature import rebuild
from ..core.specialization import Family, Specialization


def _is_hinted(leaf: Leaf) -> bool:
    return isinstance(leaf, ScalarKey) and leaf.divisor > 1


def bytecode(specialization: Specialization) -> bytes | None:
    """What release 0.1 exported, or None if it used no entry point."""
    family, key = specialization.family, specialization.key
    if not any(_is_hinted(leaf) for _, leaf in details(key).leaves):
        return None
    leaves = [
        (n, ScalarKey(leaf.dtype, 1) if isinstance(leaf, ScalarKey) else leaf)
        for n, leaf in details(key).leaves
    ]
    bare = dataclasses.replace(key, _leaves=tuple(leaves))
    entry = Family(_entry_point(family, key), family.parameters, listed=False)
    try:
        return entry.get(bare).export(with_lines=False)
    except ct.TileError:
        return family.get(bare).export(with_lines=False)


def has_same_control_flow(old: bytes, new: bytes) -> bool:
    """An early return in a helper becomes a loop that the kernel itself does not have."""

    def shape(bytecode: bytes) -> list[str]:
        return [op.name for op in decode(bytecode).body.walk() if op.regions]

    return shape(old) == shape(new)


def _entry_point(family: Family, key: CacheKey) -> Any:
    def hinted(name: str, leaf: Leaf) -> str:
        return f"tilekit_assume({name}, {leaf[1]})" if _is_hinted(leaf) else name

    def joined(cls: type, items: list[str | None]) -> str | None:
        return f"({''.join(f'{i}, ' for i in items)})" if cls is tuple and all(items) else None

    declared = inspect.signature(family.function).parameters.values()
    passed = [
        f"{parameter.name}=" * (parameter.kind is parameter.KEYWORD_ONLY) + (text or parameter.name)
        for parameter, text in zip(declared, rebuild(key, hinted, joined), strict=True)
    ]
    names = ", ".join(family.parameters.names)
    source = f"def entry({names}):\n    return tilekit_body({', '.join(passed)})\n"
    file = f"<tilekit {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {
        "__name__": __name__,
        "tilekit_assume": ct.assume_divisible_by,
        "tilekit_body": family.function,
    }
    exec(compile(source, file, "exec"), scope)
    entry: Any = scope["entry"]
    entry.__annotations__ = typing.get_type_hints(family.function, include_extras=True)
    return entry
