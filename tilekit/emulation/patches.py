"""Changes to other modules that can be undone."""

import sys
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ..support import imports


class Patches(ExitStack):
    def attribute(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value

    def after_import(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Patches a module now if it is loaded, and else when the program imports it."""
        if finder := imports.after_import(name, patch):
            self.callback(sys.meta_path.remove, finder)
