"""The warm path for torch tensors: recognise a call seen before, patch its addresses, launch.

The recogniser is generated, with the kernel's own signature and one line for each argument. A loop
over the arguments, and binding keywords by hand, would cost more than the driver's launch.
"""

import os
import struct
from collections.abc import Callable
from enum import Enum
from itertools import combinations
from threading import get_ident
from typing import Any

import cuda.tile as ct

from .. import modes
from ..arguments import ALIGNMENT, Arguments
from ..arrays import View, is_tensor
from ..parameters import Parameters
from ..specialization import Specialization, totals
from . import streams
from .packing import Packed

_MOST_SHORTCUTS = 4096
# os.environ.get takes a microsecond to find that a variable is unset.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _CUDA = os.environ.encodekey("TILEKIT_BACKEND"), os.environ.encodevalue("cuda")

# Names in the template end in `_`, to stay clear of the kernel's parameters.
_TEMPLATE = """
def traits_({names}):
    {addresses}
    return {traits}

def launch_(grid_, stream_, {signature}):
    if {other_types}:
        return older_(grid_, stream_, {passed})
    if mode_() is not default_ or environment_(backend_, cuda_) != cuda_ or 0 in grid_:
        return False
    {addresses}
    packed_, spans_, overlaps_, needs_freeze_ = known_[{traits}]
    if ({overlaps}) != overlaps_ or (needs_freeze_ and not freezes_):
        return False
    if stream_ is None:
        handle_ = current_stream_(packed_.device)
    elif stream_.device is None or stream_.device == packed_.device:
        handle_ = stream_.handle
    else:
        return False
    packed_.fill(packed_.memory, 0, {variables} *grid_, 1, 1, 1, handle_)
    packed_.launch()
    totals_.hits += 1
    return True
"""
MISSES = (KeyError, TypeError, RuntimeError, OverflowError, struct.error)
"""What a shortcut raises, before it launches, for a call that the general path must explain."""


class Shortcuts:
    def __init__(self, parameters: Parameters) -> None:
        self.launch: Callable[..., bool] | None = None
        """Takes the grid, the stream and the call's arguments. False if it did not launch."""
        self._parameters = parameters
        self._scopes: dict[tuple[type, ...], dict[str, Any]] = {}

    def learn(self, args: tuple[Any, ...], arguments: Arguments, used: Specialization) -> None:
        plain = int | float | str | Enum | ct.DType | None
        if self._parameters.grids or not all(isinstance(a, plain) or is_tensor(a) for a in args):
            return
        types = tuple(map(type, args))
        if types not in self._scopes:
            self._scopes[types] = self._generate(args, arguments.views[0])
            self.launch = self._scopes[types]["launch_"]
        scope, views = self._scopes[types], arguments.views
        overlaps = [-b.span < b.address - a.address < a.span for a, b in combinations(views, 2)]
        if len(scope["known_"]) >= _MOST_SHORTCUTS:
            scope["known_"].clear()
        scope["known_"][scope["traits_"](*args)] = (
            Packed(used, arguments.device, arguments.values),
            [view.span for view in views],
            tuple(overlaps),
            used.key != arguments.key,  # another key's code, which only `frozen` allows
        )

    def _generate(self, args: tuple[Any, ...], tensor: View) -> dict[str, Any]:
        parameters, low_bits = self._parameters, ALIGNMENT - 1
        # A shortcut's memory is rewritten for each launch, so threads do not share them.
        traits, variables, tensors = ["thread_()"], [], []
        for name, rule, arg in zip(parameters.names, parameters.rules, args, strict=True):
            if is_tensor(arg):
                tensors.append(name)
                variables.append(f"{name}_at_")
                traits += [
                    f"{name}.{trait}" for trait in ("dtype", "shape", "stride()", "get_device()")
                ]
                traits.append(f"{name}_at_ & {low_bits}")
            elif rule.constant or isinstance(arg, Enum) or not isinstance(arg, int | float):
                traits.append(f"{name}.hex()" if isinstance(arg, float) else name)
            else:
                variables.append(name)
                traits += [f"not {name} & {low_bits}"] * isinstance(arg, int)
        overlaps = (
            f"-spans_[{j}] < {b}_at_ - {a}_at_ < spans_[{i}], "
            for (i, a), (j, b) in combinations(enumerate(tensors), 2)
        )
        source = _TEMPLATE.format(
            names=", ".join(parameters.names),
            signature=parameters.bare_signature(),
            passed=", ".join(parameters.passing(name, name) for name in parameters.names),
            other_types=" or ".join(
                f"type_({name}) is not types_[{i}]" for i, name in enumerate(parameters.names)
            ),
            addresses="; ".join(f"{name}_at_ = {name}.data_ptr()" for name in tensors),
            traits=", ".join(traits),
            overlaps="".join(overlaps),
            variables="".join(f"{variable}, " for variable in variables),
        )
        scope = {
            "backend_": _BACKEND,
            "cuda_": _CUDA,
            "current_stream_": streams.current_of(tensor),
            "default_": modes.DEFAULT,
            "defaults_": parameters.defaults,
            "known_": {},
            "environment_": _ENVIRONMENT.get,
            "freezes_": modes.freezes,
            "mode_": modes.current.get,
            "older_": self.launch or (lambda *args, **kwargs: False),
            "thread_": get_ident,
            "totals_": totals,
            "type_": type,
            "types_": tuple(map(type, args)),
        }
        exec(source, scope)
        return scope
