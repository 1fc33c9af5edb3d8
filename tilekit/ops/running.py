"""Runs an operation: checks, plans, allocates and launches, or repeats a trace of all that."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import backends, driver, launching, symbolic
from ..arrays import NOWHERE, Library, Stream, View, contiguous, parse_stream, require
from ..backends.cuda import memory, streams
from ..core import modes
from ..core.arguments import common_device, require_storage
from ..tuning import choices
from . import usage
from .operation import Operation
from .plan import Plan, Spec

_ALIGNMENT = 512
"""That of each workspace, as of torch's own allocations."""


class Request(NamedTuple):
    """What an operation's checks give."""

    operation: Operation
    tokens: int
    views: list[View]
    """The caller's arrays, named as in the plan. New arrays are of the kind of the first."""
    tables: Mapping[str, View] = {}
    """An earlier operation's results, which the caller never sees. They may exceed the plan's."""
    home: int | None = None
    """The stream that the tables were allocated on, if they must be kept alive off it."""

    def placed(self) -> list[View]:
        """The arrays that must share a device."""
        return [*self.views, *self.tables.values()]


class Result(NamedTuple):
    operation: Any
    tokens: int
    arrays: dict[str, Any]
    """Those that were allocated for the caller."""
    library: Library
    stream: int | None
    """The handle that the work went on. None on the host."""


class Runner:
    """Makes calls of one kind. `check` takes a call's arguments, and gives its Request."""

    def __init__(self, check: Callable[..., Request]) -> None:
        self._check, self._path = check, symbolic.WarmPath(self._run, self._record)

    def __call__(self, *args: Any, stream: Any = None, joined: bool = False) -> Result:
        """A `joined` stream is ordered with the current one, so memory is taken on that."""
        return self._path.call(None if stream is None else parse_stream(stream), joined, args)

    def _run(self, stream: Stream | None, joined: bool, args: Any) -> tuple[Result, bool]:
        request = self._check(*args)
        if dry := modes.current.get().dry:
            return _skip(dry, request, stream), False
        plan, arrays = _prepare(request, stream)
        model, handle = request.views[0], None
        hosts = plan.hosts()
        new = _allocate(model, plan, arrays | hosts, None if joined else stream)
        for name, host in hosts.items():
            arrays[name] = _seen_as(require(name, new[host]), plan.arrays[name])
        for step in plan.steps:
            launching.run(step.launch_on(arrays | new, stream))
        if plan.steps:
            request.operation.note_use(range(request.tokens, request.tokens + 1))
        if model.device >= 0:
            handle = streams.choose(stream, [model], model.device)
            if plan.steps:
                _keep_alive(request, handle, stream, [*new.values()])
        results = {name: array for name, array in new.items() if name not in plan.workspaces}
        is_plain = handle is not None and not model.library.has_hooks and modes.are_default()
        return Result(*request[:2], results, model.library, handle), is_plain and bool(plan.steps)

    def _record(self, stream: Stream | None, joined: bool, args: Any) -> Result:
        """As `_run`, with all the workspaces in one allocation."""
        launching.require_default_modes()
        symbolic.watch(choices.generation)
        request = self._check(*args)
        request = request._replace(operation=symbolic.concrete(request.operation))
        plan, arrays = _prepare(request, stream)
        model, new, results = request.views[0], [], {}

        def allocate(shape: tuple[int, ...], dtype: str) -> Any:
            call = model.array, model.device, shape, dtype, None if joined else stream
            array, address = model.library.record_allocation(*call)
            new.append(array)
            return address

        offsets, size, hosts = {}, 0, plan.hosts()
        for name, spec in plan.arrays.items():
            if name in hosts:
                continue
            if name in plan.workspaces:
                offsets[name] = size
                size += (spec.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            elif name not in arrays:
                arrays[name] = _new_view(model, spec, allocate(spec.shape, spec.dtype))
                results[name] = new[-1]
        offsets |= {name: offsets[host] for name, host in hosts.items()}
        start = allocate((size,), "uint8") if size else 0
        for name, offset in offsets.items():
            arrays.setdefault(name, _new_view(model, plan.arrays[name], start + offset))
        handle = launching.record([step.launch_on(arrays, stream) for step in plan.steps])
        _keep_alive(request, handle, stream, new)
        span = [symbolic.example_of(request.tokens)] * 2
        widening = "if not {0}[0] <= {1} <= {0}[1]: {2}({3}, {0}, {1})"
        symbolic.effect(widening, span, request.tokens, usage.widen, request.operation)
        return Result(*request[:2], results, model.library, handle)


def _skip(dry: modes.DryRun, request: Request, stream: Stream | None) -> Result:
    """Its results are zeros, so that code which indexes with them stays within bounds."""
    device, model = common_device(request.placed()), request.views[0]
    plan = _plan(request, device, stream)
    if plan.steps:
        dry.operation(request, plan, device, stream)
    given = [*(view.name for view in request.views), *request.tables, *plan.workspaces]
    results = _allocate(model, plan, given, stream)
    for name, array in results.items() if model.device != NOWHERE else ():
        memory.fill(require(name, array), 0)
    return Result(*request[:2], results, model.library, None)


def _allocate(
    model: View, plan: Plan, given: Collection[str], stream: Stream | None
) -> dict[str, Any]:
    return {
        name: model.library.allocate(model.array, model.device, own.shape, own.dtype, stream)
        for name, own in plan.arrays.items()
        if name not in given
    }


def _plan(request: Request, device: int, stream: Stream | None) -> Plan:
    machine = request.operation.machine(backends.resolve(device, stream))
    return request.operation.plan(request.tokens, machine)


def _prepare(request: Request, stream: Stream | None) -> tuple[Plan, dict[str, Any]]:
    """The plan, and those of its arrays that exist already."""
    device = common_device(placed := request.placed())
    require_storage(placed)
    plan = _plan(request, device, stream)
    used = (view for view in request.views if view.name in plan.arrays)
    return plan, {v.name: _seen_as(v, plan.arrays[v.name]) for v in used} | {**request.tables}


def _seen_as(view: View, spec: Spec) -> View:
    """The plan sees transposed weights as they are stored, and usual strides on axes of one."""
    strides, owner = contiguous(spec.shape), (view.owner,)
    return replace(view, shape=spec.shape, strides=strides, dtype=spec.dtype, owner=owner)


def _new_view(model: View, spec: Spec, address: int) -> View:
    return _seen_as(replace(model, address=address, writable=True, is_own=True), spec)


def _keep_alive(request: Request, handle: int, named: Stream | None, new: list[Any]) -> None:
    """The caller never sees the workspaces or the tables, so it cannot keep them."""
    model = request.views[0]
    tables = [view.array for view in request.tables.values() if request.home is not None]
    if not model.library.current_stream():  # so it frees memory in no stream's order
        given = [view.array for view in request.views]
        symbolic.run(driver.keep_alive, model.device, handle, [given, new, tables])
    # Asking about capture takes time. For a named stream, who manages it may differ at each call.
    if tables or named is not None or not model.library.manages_capture(None):
        place = model.device, handle, named
        symbolic.run(_keep_for_stream, model.library, *place, request.home, tables, new)


def _keep_for_stream(
    library: Library,
    device: int,
    handle: int,
    named: Stream | None,
    home: int | None,
    tables: list[Any],
    new: list[Any],
) -> None:
    if driver.is_capturing(handle):
        if memory := tables + ([] if library.manages_capture(named) else new):
            driver.keep_with_graph(handle, memory)
    elif tables and home != handle:
        driver.keep_alive(device, handle, tables)
