"""Finds the inputs that a custom op's kernels write and its `mutates_args` leaves out.

torch.compile trusts that declaration, and drops or reorders a write that it was not told of.
"""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any

import torch

from ..arrays import written_addresses
from ..arrays.torch_state import example_of, spec_of
from ..backends.cuda import cubins
from ..core import convention, modes
from ..core.specialization import Specialization
from ..errors import ArgumentError, TilekitError
from ..support import caller
from .op_shapes import finding_shapes, is_being_compiled

_COMPILED_CODE = ("torch._functorch._aot_autograd.", "torch._inductor.")


class Mutations:
    def __init__(self, name: str, function: Callable[..., Any], declared: Collection[str]) -> None:
        self._name, self._function = name, function
        parameters = inspect.signature(function).parameters
        self._names = list(parameters)
        self._declared = set(parameters if declared == "unknown" else declared)
        self._found: set[str] = set()

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The op itself. An eager call is right anyway, and so only warns."""
        outer, token = written_addresses.get(), written_addresses.set(written := list[int]())
        try:
            result = self._function(*args, **kwargs)
        finally:
            written_addresses.reset(token)
        if outer is not None:
            outer += written
        if written and (names := self._undeclared(args, lambda own: _holds_any(own, written))):
            if outer is None and _is_in_compiled_code():
                raise ArgumentError(self._explanation(names))
            if not names <= self._found:
                self._found |= names
                caller.warn(self._explanation(names))
        return result

    def shapes(self, /, *args: Any, **kwargs: Any) -> Any:
        """The op with its launches skipped, on tensors that have no data."""
        if (dry := modes.current.get().dry) and (dry.only_finds_shapes or not is_being_compiled()):
            return self._function(*args, **kwargs)  # for another op's shapes, or for a warm-up
        written: list[torch.UntypedStorage] = []

        def skip(describe: Callable[..., Any], call: tuple[Any, ...]) -> None:
            # What only real data can settle, or the launch will refuse, is left to `run`.
            with contextlib.suppress(Exception), modes.changed(backend="reference"):
                tensors: dict[int, torch.Tensor] = {}
                launch = describe(_with_specs(call, tensors))
                passed = [tensor.untyped_storage() for tensor in tensors.values()]
                if self._undeclared(args, lambda own: any(own is other for other in passed)):
                    views = convention.arrays_at(
                        launch.arguments, _written_by(launch.specialization)
                    )
                    own = (tensors.get(id(view.array)) for view in views)
                    written.extend(tensor.untyped_storage() for tensor in own if tensor is not None)

        try:
            with finding_shapes(skip, args):
                result = self._function(*args, **kwargs)
        except TilekitError as error:
            raise ArgumentError(
                f"The output shapes of op {self._name} cannot be found by running it without data."
                f" Pass `fake` to custom_op. It failed with: {error}"
            ) from error
        self.refuse_if_traced(self._undeclared(args, lambda own: any(own is s for s in written)))
        return result

    def refuse_if_traced(self, names: Collection[str] = ()) -> None:
        if (names or self._found) and is_being_compiled():
            raise ArgumentError(self._explanation(names or self._found))

    def _undeclared(self, args: tuple[Any, ...], is_written: Callable[[Any], bool]) -> set[str]:
        """torch passes every tensor by position."""
        inputs = list(_storages(zip(self._names, args, strict=False)))
        found = [
            (name, own) for name, own in inputs if name not in self._declared and is_written(own)
        ]
        declared = [own for name, own in inputs if name in self._declared] if found else []
        return {name for name, own in found if not any(own is other for other in declared)}

    def _explanation(self, names: Collection[str]) -> str:
        return (
            f"Op {self._name} launches a kernel that writes to `{'`, `'.join(sorted(names))}`,"
            " which its `mutates_args` leaves out, so torch.compile would lose the write. Pass"
            f" mutates_args={sorted(self._declared | set(names))} to custom_op, or write to a copy."
        )


def _storages(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, torch.UntypedStorage]]:
    for name, value in named:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor) and item.layout is torch.strided:
                yield name, item.untyped_storage()


def _holds_any(storage: torch.UntypedStorage, addresses: list[int]) -> bool:
    end = (start := storage.data_ptr()) + storage.nbytes()
    return any(start <= address < end for address in addresses)


def _is_in_compiled_code() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_COMPILED_CODE):
        frame = frame.f_back
    return frame is not None


@lru_cache(256)
def _written_by(specialization: Specialization) -> frozenset[int]:
    built = next(iter(specialization.built.values()), None)
    return built.written if built else cubins.written_by(specialization.export())


def _with_specs(value: Any, tensors: dict[int, torch.Tensor]) -> Any:
    """`tensors` receives each tensor, under the id of the spec that takes its place."""
    if isinstance(value, torch.Tensor):
        tensors[id(spec := spec_of(value))] = value
        return spec
    if isinstance(value, dict):
        return {name: _with_specs(item, tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_with_specs(item, tensors) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_with_specs(vars(value), tensors))
    return example_of(value)
