"""The warm path of a whole call on torch's GPU tensors: checked, planned and packed once.

A repeat allocates its results and one workspace, patches the addresses in, and submits.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from threading import get_ident
from typing import Any, NamedTuple

from ..arrays import Library, View, parse_stream
from ..arrays.torch_state import is_tensor
from ..arrays.torch_tensors import Torch
from ..backends.cuda import streams
from ..backends.cuda.backend import CudaBackend
from ..core import freezing, modes
from ..core.arguments import ALIGNMENT
from ..tuning import choices
from . import execution
from .plan import MoeOperation, Named, Plan
from .requests import Request, Routes

_MOST_REPEATS = 4096
_WORKSPACE_ALIGNMENT = 512
"""That of torch's own allocations."""
_LOWEST_ADDRESS = Torch.probes.lowest_address


class Done(NamedTuple):
    operation: MoeOperation
    tokens: int
    results: dict[str, Any]
    """At least the arrays that were allocated for the caller."""
    library: Library
    stream: int | None
    """The handle that the work went on. None on the host."""


_known: dict[object, "_Repeat"] = {}


def run(
    options: object,
    names: Sequence[str],
    operands: Sequence[Any],
    routes: Routes | None,
    check: Callable[[], Request],
    stream: Any,
    joined: bool = False,
) -> Done:
    """As `execution.run(check(), stream, joined)`.

    `operands` are the caller's arrays or None, under the plan's `names`. `options` holds all else
    that `check` depends on.
    """
    key = None
    if modes.are_default():
        try:
            addresses = [0 if array is None else array.data_ptr() for array in operands]
            traits = map(_traits, operands, addresses)
            sorting = routes and (routes[:3], routes.tables[1].get_device(), routes.tables[1].shape)
            found = _known.get(key := (get_ident(), options, sorting, *traits))
        except (AttributeError, RuntimeError, TypeError):  # another library's array, or a mistake
            key = found = None
        if found and (done := found.run(operands, addresses, routes, stream, joined)):
            return done
    request = check()
    arrays, model = execution.run(request, stream, joined), request.views[0]
    if model.device < 0:
        return Done(request.operation, request.tokens, arrays, model.library, None)
    if key and request.tokens and all(is_tensor(view.array) for view in request.placed()):
        _learn(key, request, names, arrays)
    handle = streams.choose(parse_stream(stream), [model], model.device)
    return Done(request.operation, request.tokens, arrays, model.library, handle)


def _traits(tensor: Any, address: int) -> object:
    """All that the checks and the plan depend on."""
    if tensor is None:
        return None
    return (
        type(tensor),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.get_device(),
        tensor.is_neg(),
        tensor.untyped_storage().nbytes(),
        address % ALIGNMENT,
        address < _LOWEST_ADDRESS,
    )


def _learn(key: object, request: Request, names: Sequence[str], arrays: dict[str, Any]) -> None:
    backend, work = execution.prepare(request, None)
    if isinstance(backend, CudaBackend):
        if len(_known) >= _MOST_REPEATS:
            _known.clear()
        if (repeat := _Repeat(request, names, arrays, backend, work)).sequence:
            _known[key] = repeat


class _Repeat:
    """It holds none of the caller's arrays.

    Addresses are listed for the operands, the routing's tables, the results, then the workspaces.
    """

    def __init__(
        self,
        request: Request,
        names: Sequence[str],
        arrays: dict[str, Any],
        backend: CudaBackend,
        work: Plan,
    ) -> None:
        self._operation, self._tokens = request.operation, request.tokens
        self._generation = choices.generation[0]
        model = request.views[0]
        self._model = replace(model, array=model.array.detach().new_empty(0), owner=None)
        self._current_stream = model.library.current_stream()
        spans = {view.name: view.span for view in request.views}
        brought = [name if name in spans else None for name in names]
        brought += work.sorting.table_sizes if request.routes else ()
        results = [name for name in work.arrays if name not in (*brought, *work.workspaces)]
        self._results = [(name, work.arrays[name].shape, work.dtypes[name]) for name in results]
        sizes = (work.arrays[name].nbytes for name in work.workspaces)
        rounded = (-(-size // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT for size in sizes)
        *self._offsets, self._workspace_bytes = accumulate(rounded, initial=0)
        self._tables = len(work.sorting.table_sizes)
        self._out = brought.index("out") if "out" in brought else None
        self._spans = [spans.get(name, 0) for name in names]

        order = [*brought, *results, *work.workspaces]
        launches, places = [], dict[View, int]()
        for step in work.steps:
            launch = step.kernel.describe(
                step.grid, None, tuple(step.arguments(arrays)), step.early
            )
            named = (order.index(arg) for arg in step.args if type(arg) is Named)
            places |= zip(launch.arguments.views, named, strict=True)
            launches.append(launch)
        self.sequence = backend.pack(launches, places)

    def run(
        self,
        operands: Sequence[Any],
        addresses: list[int],
        routes: Routes | None,
        stream: Any,
        joined: bool,
    ) -> Done | None:
        """None if the general path must decide."""
        model, sequence = self._model, self.sequence
        assert sequence and self._current_stream
        if self._generation != choices.generation[0]:
            return None
        if sequence.needs_freeze and not freezing.blocks:
            return None
        if stream is None:
            handle = self._current_stream(model.device)
        else:
            handle = streams.choose(stream := parse_stream(stream), (), model.device)
        library, home = model.library, None if joined else stream
        if self._out is not None:
            if self._overlaps(self._out, addresses):
                return None
            library.mark_written()([operands[self._out]])  # type: ignore[misc]
        if routes:
            addresses += [table.data_ptr() for table in routes.tables[: self._tables]]
        results, allocated = {}, []
        for name, shape, dtype in self._results:
            results[name] = array = library.allocate(model, shape, dtype, home)
            addresses.append(array.data_ptr())
        if self._workspace_bytes:
            allocated.append(library.allocate(model, (self._workspace_bytes,), "uint8", home))
        start = allocated[0].data_ptr() if allocated else 0
        addresses += [start + offset for offset in self._offsets]
        sequence.submit(addresses, handle)
        execution.keep_alive(model, handle, stream, routes, [*allocated, *results.values()])
        return Done(self._operation, self._tokens, results, library, handle)

    def _overlaps(self, own: int, addresses: list[int]) -> bool:
        start, end = addresses[own], addresses[own] + self._spans[own]
        pairs = zip(addresses, self._spans, strict=True)
        return sum(address < end and start < address + span for address, span in pairs) > 1
