"""Where CuPy cannot run, NumPy stands in for it. That is decided when the program imports it."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .. import driver
from . import cupy_modules
from .device import Gpu, NotServedError
from .patches import Patches


def install(patches: Patches, gpu: Gpu) -> None:
    if "cupy" not in sys.modules:
        sys.meta_path.insert(0, importer := _Importer(patches, gpu))
        patches.callback(sys.meta_path.remove, importer)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, patches: Patches, gpu: Gpu) -> None:
        self._patches, self._gpu, self._is_real = patches, gpu, False
        self._modules: dict[str, cupy_modules.Contents] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_real or name.partition(".")[0] not in ("cupy", "cupyx"):
            return None
        if "." in name and name not in self._modules:
            raise ModuleNotFoundError(str(NotServedError.of(name)), name=name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        # Asking for a device starts CUDA, which a program that only probes for CuPy must not do.
        if not self._modules and PathFinder.find_spec("cupy") and driver.has_device():
            self._is_real = True
            del sys.modules[name]
            importlib.import_module(name)
            return
        self._modules = self._modules or cupy_modules.modules(self._gpu)
        lender, names = self._modules[name]

        def find(attribute: str) -> Any:
            if f"{name}.{attribute}" in self._modules:
                return importlib.import_module(f"{name}.{attribute}")
            return cupy_modules.borrowed(name, lender, attribute)

        vars(module).update(names, __getattr__=find)
        self._patches.callback(sys.modules.pop, name, None)
