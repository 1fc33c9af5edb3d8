"""Manifests: the keys that a run used, as versioned JSON."""

import functools
import importlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import cuda.tile as ct

from ..core.keys import Aggregate, ArrayKey, CacheKey, ConstantKey, Leaf, ScalarKey
from ..core.specialization import Family
from ..errors import ArgumentError, TilekitError
from ..kernel import TileKernel
from ..support import storage

FORMAT = storage.Format("tilekit manifest", 1, (".json",), rb'\s*\{.*"tilekit manifest"')


@dataclass(frozen=True)
class Entry:
    name: str
    """The kernel's function, as `module:qualified.name`."""
    stored_key: dict[str, Any]

    def key(self) -> CacheKey:
        try:
            return _decode_key(self.stored_key)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise TilekitError(
                f"A stored key of {self.name} is damaged ({error!r}). Save the manifest again."
            ) from None

    def families(self) -> list[Family]:
        """The kernel at that name; or, where there is none, each live kernel made from it."""
        cause = "it is no tile_kernel"
        try:
            if isinstance(found := _resolve(self.name), TileKernel):
                return [found._family]
        except TilekitError as error:
            cause = str(error.__cause__)
        if families := [f for f in list(Family.living.values()) if _name(f.function) == self.name]:
            return families
        raise TilekitError(
            f"Kernel {self.name} was not found: {cause}. Define it in a module that can be"
            " imported, or create it before this call."
        )

    def to_json(self) -> dict[str, Any]:
        return {"kernel": self.name, "key": self.stored_key}


def used(kernels: Iterable[TileKernel] | None = None) -> list[Entry]:
    families = list(Family.living.values()) if kernels is None else []
    for kernel in kernels or ():
        if not isinstance(kernel, TileKernel):
            raise ArgumentError(f"`kernels` holds {kernel!r}. Pass what tile_kernel returns.")
        families.append(kernel._family)
    return [Entry(_name(f.function), _encode_key(key)) for f in families for key in list(f.ready)]


def save_manifest(path: str | os.PathLike[str], kernels: Iterable[TileKernel] | None = None) -> int:
    """Writes the keys compiled so far, by default of every kernel. Returns their number."""
    return write(path, used(kernels))


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> int:
    rows = sorted({json.dumps(entry.to_json()) for entry in entries})
    head = f'{{"format": "{FORMAT.name}", "version": {FORMAT.version}, "entries": [\n'
    storage.save(Path(path), (head + ",\n".join(rows) + "\n]}\n").encode(), FORMAT)
    return len(rows)


def read(path: str | os.PathLike[str]) -> list[Entry]:
    with storage.reading(path, FORMAT):
        document = storage.versioned(json.loads(Path(path).read_bytes()), path, FORMAT)
        return [Entry(row["kernel"], row["key"]) for row in document["entries"]]


def _name(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def _resolve(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise TilekitError(
            f"{name} cannot be imported ({error}). Define it in a module."
        ) from error


def _encode_constant(leaf: ConstantKey) -> dict[str, Any]:
    if isinstance(leaf.token, Enum):
        return {"enum": _name(leaf.type), "member": leaf.token.name}
    if isinstance(leaf.token, ct.DType):
        return {"dtype": str(leaf.token)}
    return {"float" if leaf.type is float else "value": leaf.token}


def _decode_constant(stored: dict[str, Any]) -> Any:
    if "enum" in stored:
        return _resolve(stored["enum"])[stored["member"]]
    if "dtype" in stored:
        return getattr(ct, stored["dtype"])
    return float.fromhex(stored["float"]) if "float" in stored else stored["value"]


def _encode_key(key: CacheKey) -> dict[str, Any]:
    def leaf(name: str, leaf: Leaf) -> dict[str, Any]:
        if isinstance(leaf, ConstantKey):
            return {"name": name, "constant": _encode_constant(leaf)}
        return {"name": name, "array" if isinstance(leaf, ArrayKey) else "scalar": leaf._asdict()}

    def node(item: Aggregate | None) -> Any:
        return item and {"type": _name(item.type), "items": list(map(node, item.items))}

    return {
        "kernel": key.kernel,
        "grid": key.grid,
        "layout": list(map(node, key._layout)),
        "leaves": [leaf(*pair) for pair in key._leaves],
        "aliases": key._aliases,
        "options": key._options,
    }


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def _decode_key(stored: dict[str, Any]) -> CacheKey:
    def leaf(row: dict[str, Any]) -> Leaf:
        if "constant" in row:
            return ConstantKey.of(_decode_constant(row["constant"]))
        if "scalar" in row:
            return ScalarKey(**row["scalar"])
        return ArrayKey(**{field: _tuples(value) for field, value in row["array"].items()})

    def node(item: Any) -> Aggregate | None:
        return item and Aggregate(_resolve(item["type"]), tuple(map(node, item["items"])))

    return CacheKey(
        stored["kernel"],
        _tuples(stored["grid"]),
        tuple(map(node, stored["layout"])),
        tuple((row["name"], leaf(row)) for row in stored["leaves"]),
        _tuples(stored["aliases"]),
        _tuples(stored["options"]),
    )
