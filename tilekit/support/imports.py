"""Work that waits until the program imports a module, so that tilekit need not import it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], object]) -> "_Watcher | None":
    """Acts now if the module is loaded. If not, it gives the entry that it put in sys.meta_path."""
    if module := sys.modules.get(name):
        action(module)
        return None
    sys.meta_path.insert(0, finder := _Watcher(name, action))
    return finder


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name, self.action, self.searching = name, action, False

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

            def execute_and_act(module: ModuleType) -> None:
                vars(spec.loader).pop("exec_module", None)  # another watcher may have done so
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act
        return spec
