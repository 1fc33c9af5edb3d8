"""The warm path: recognise a call seen before, patch its addresses, launch.

The recogniser is generated, with one line for each argument, since a loop over the arguments would
cost more than the driver's launch. It names them by position, so no parameter's name can collide.
"""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import combinations
from operator import itemgetter
from threading import get_ident
from typing import Any

import cuda.tile as ct

from ...arrays import View
from ...core import convention, freezing, modes
from ...core.arguments import ALIGNMENT
from ...core.backend import Launch
from ...core.parameters import Parameters, Rule
from ...core.specialization import Code, totals
from .cubins import Cubin
from .packing import Packed

_MOST_SHORTCUTS = 4096

_TEMPLATE = """
def traits({names}):
    {addresses}
    return {traits}

def launch(grid, stream, args):
    {names} = args
    if {other_types}:
        return older(grid, stream, args)
    if mode() is not default or hooks or environment(backend, cuda) != cuda:
        return False
    {addresses}
    packed, spans, overlaps, needs_freeze, written, _ = known[{traits}]
    if {suspect}:
        describe_again(args)
    if ({overlaps}) != overlaps or (needs_freeze and not freezes):
        return False
    if stream is None:
        handle = current_stream(packed.device)
    elif stream.device is None or stream.device == packed.device:
        handle = stream.handle
    else:
        return False
    packed.fill(packed.memory, 0, {variables} *grid, 1, 1, 1, handle)
    mark_written(written(args))
    if packed.try_launch():
        packed.launch()
    totals.hits += 1
    return True
"""
MISSES = (KeyError, TypeError, RuntimeError, OverflowError, struct.error)
"""What a shortcut raises, before it launches, for a call that the general path must explain."""


class Shortcuts:
    def __init__(self, parameters: Parameters) -> None:
        self.launch: Callable[..., bool] = lambda grid, stream, args: False
        """Takes the grid, the stream and a value for each parameter. False if it did not launch."""
        self._parameters = parameters
        self._scopes: dict[tuple[type, ...], dict[str, Any]] = {}

    def learn(self, args: tuple[Any, ...], launch: Launch, code: Code) -> None:
        arguments, views = launch.arguments, launch.arguments.views
        if not isinstance(code, Cubin) or arguments.device < 0 or not self._suits(args, views):
            return
        types = tuple(map(type, args))
        if types not in self._scopes:
            self._scopes[types] = self._generate(args, views)
            self.launch = self._scopes[types]["launch"]
        outputs = convention.outputs(arguments, code.written)
        known = self._scopes[types]["known"]
        if len(known) >= _MOST_SHORTCUTS:
            known.clear()
        known[self._scopes[types]["traits"](*args)] = (
            Packed(code, arguments.device, arguments, launch.starts_early),
            [view.span for view in views],
            tuple(-b.span < b.address - a.address < a.span for a, b in combinations(views, 2)),
            code.key != arguments.key,  # another key's code, which only `frozen` allows
            _picker([self._parameters.names.index(view.name) for view in outputs]),
            list(filter(dataclasses.is_dataclass, args)),  # known by id, which must stay theirs
        )

    def _suits(self, args: tuple[Any, ...], views: list[View]) -> bool:
        """Whether every argument is a plain value, or an array of one library with probes."""
        parameters, library = self._parameters, views[0].library
        return (
            library.probes is not None
            and not parameters.grids
            and all(
                library.owns(arg) or _is_plain(rule, arg)
                for rule, arg in zip(parameters.rules, args, strict=True)
            )
        )

    def _generate(self, args: tuple[Any, ...], views: list[View]) -> dict[str, Any]:
        library, low_bits = views[0].library, ALIGNMENT - 1
        assert library.probes is not None
        names = [f"a{position}" for position in range(len(args))]
        # A shortcut's memory is rewritten for each launch, so threads do not share them.
        traits, variables, arrays = ["thread()"], [], []
        for name, rule, arg in zip(names, self._parameters.rules, args, strict=True):
            if library.owns(arg):
                arrays.append(name)
                variables.append(f"{name}_at")
                traits += [trait.format(name) for trait in library.probes.traits]
                traits.append(f"{name}_at & {low_bits}")
            elif dataclasses.is_dataclass(arg):
                traits.append(f"id({name})")
            elif rule.constant or isinstance(arg, Enum) or not isinstance(arg, int | float):
                traits.append(f"{name}.hex()" if isinstance(arg, float) else name)
            else:
                variables.append(name)
                traits += [f"not {name} & {low_bits}"] * isinstance(arg, int)
        overlaps = (
            f"-spans[{j}] < {b}_at - {a}_at < spans[{i}], "
            for (i, a), (j, b) in combinations(enumerate(arrays), 2)
        )
        source = _TEMPLATE.format(
            names="".join(f"{name}, " for name in names),
            other_types=" or ".join(f"type({name}) is not {name}_type" for name in names),
            addresses="; ".join(f"{a}_at = {library.probes.address.format(a)}" for a in arrays),
            traits=", ".join(traits),
            suspect=" or ".join(f"{a}_at < {library.probes.lowest_address}" for a in arrays),
            overlaps="".join(overlaps),
            variables="".join(f"{variable}, " for variable in variables),
        )
        scope = {
            "backend": modes.BACKEND_VARIABLE,
            "cuda": modes.CUDA,
            "current_stream": library.current_stream(),
            "default": modes.DEFAULT,
            "describe_again": lambda args: [
                library.describe(name, arg)
                for name, arg in zip(self._parameters.names, args, strict=True)
                if library.owns(arg)
            ],
            "mark_written": library.mark_written() or len,
            "environment": modes.environment,
            "freezes": freezing.blocks,
            "hooks": modes.hooks,
            "known": {},
            "mode": modes.current.get,
            "older": self.launch,
            "thread": get_ident,
            "totals": totals,
            **{f"{name}_type": type(arg) for name, arg in zip(names, args, strict=True)},
        }
        exec(source, scope)
        return scope


def _picker(positions: list[int]) -> Callable[[tuple[Any, ...]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _is_plain(rule: Rule, value: Any) -> bool:
    if dataclasses.is_dataclass(value):
        return rule.constant
    return isinstance(value, int | float | str | Enum | ct.DType | None)
