"""Changes to other modules that can be undone."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any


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
        if name in sys.modules:
            patch(sys.modules[name])
            return
        finder = _Watcher(name, patch)
        sys.meta_path.insert(0, finder)
        self.callback(sys.meta_path.remove, finder)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name, self.patch, self.searching = name, patch, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                del spec.loader.exec_module
                execute(module)
                self.patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
