"""Where CuPy cannot run, NumPy stands in for the part of it that kernels' callers use."""

from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .torch_on_cpu import Event, Stream


def module() -> ModuleType:
    cupy: Any = ModuleType("cupy", __doc__)
    cupy.__spec__ = ModuleSpec("cupy", None)
    cupy.__getattr__ = lambda name: getattr(np, name)
    cupy.asnumpy = np.array
    cupy.cuda = SimpleNamespace(
        Stream=Stream,
        Event=Event,
        get_current_stream=Stream,
        runtime=SimpleNamespace(deviceSynchronize=lambda: None, getDeviceCount=lambda: 1),
    )
    return cupy
