"""How a stored file names a kernel or a type, and finds it again in another process."""

import contextlib
import functools
import importlib
from typing import Any

from ..core.identity import captured, closure_digest, name_of, under_its_name
from ..core.specialization import Family
from ..errors import TilekitError
from ..kernel import TileKernel, kernel_of


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def reference(family: Family) -> dict[str, str]:
    """A kernel that is not found under its name, as a factory's are not, adds what it captured."""
    stored = {"kernel": name_of(family.function)}
    found = under_its_name(family.function)
    is_named = isinstance(found, TileKernel) and kernel_of(found).family is family
    return stored if is_named else stored | {"closure": closure_digest(family.function)}


def find_families(name: str, closure: str | None) -> list[Family]:
    """The kernel under that name, or else the living ones that were made from that function."""
    cause = "it is no tile_kernel"
    try:
        if isinstance(found := _imported(name), TileKernel) and closure is None:
            return [kernel_of(found).family]
    except (ImportError, AttributeError) as error:
        cause = str(error)
    if families := [f for f in list(Family.living.values()) if name_of(f.function) == name]:
        return [
            family for family in families if closure_digest(family.function) == closure
        ] or families
    raise TilekitError(
        f"Kernel {name} was not found: {cause}. Define it in a module that can be imported, or"
        " create it before this call."
    )


def find_type(name: str, family: Family) -> Any:
    """A dataclass or an enum. One made inside a function is looked for among the living."""
    with contextlib.suppress(ImportError, AttributeError):
        if isinstance(found := _imported(name), type):
            return found
    classes = [object]
    for cls in classes:
        classes += type.__subclasses__(cls)
    named = [cls for cls in classes if name_of(cls) == name]
    if not named:
        raise TilekitError(f"Type {name} was not found. Define it before this call.")
    own = {id(t) for v in captured(family.function) for t in (v, type(v))}
    return next((cls for cls in named if id(cls) in own), named[-1])
