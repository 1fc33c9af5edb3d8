"""Carries a plan out: allocates, launches, and keeps the memory alive."""

from typing import Any

from .. import backends, driver
from ..arrays import ArraySpec, Stream, View, parse_stream
from ..backends.cuda import streams
from ..core.arguments import common_device, require_storage
from ..serving import operations
from .plan import Machine, plan
from .requests import Request


def run(request: Request, stream: Any, joined: bool = False) -> dict[str, Any]:
    """Returns every array of the plan.

    A `joined` stream is ordered with the current one before and after, so memory is taken there.
    """
    stream, placed, model = parse_stream(stream), request.placed(), request.views[0]
    device = common_device(placed)
    require_storage(placed)
    backend = backends.resolve(device, stream)
    machine = Machine.of(backend.target.architecture, backend.multiprocessors())
    work = plan(request.operation, request.tokens, machine)
    used = (view for view in request.views if view.name in work.arrays)
    arrays = {view.name: _seen_as(view, work.arrays[view.name]) for view in used}
    arrays |= request.tables(work.sorting) | (request.vouched or {})
    allocated, home = [], None if joined else stream
    for name, spec in work.arrays.items():
        if name not in arrays:
            arrays[name] = model.library.allocate(model, spec.shape, work.dtypes[name], home)
            allocated.append(arrays[name])
    for step in work.steps:
        step.launcher._on(stream)(*step.arguments(arrays))
    if work.steps:
        operations.record(request.operation, range(request.tokens, request.tokens + 1))
        if device >= 0:
            _keep_alive(request, arrays, allocated, stream)
    return arrays


def home_of_tables(ids: View, stream: Any) -> int | None:
    """The stream in whose order a routing's tables are freed. None if that is no concern."""
    if ids.device < 0:
        return None
    handle = streams.choose(stream := parse_stream(stream), [ids], ids.device)
    return None if driver.is_capturing(handle) and ids.library.manages_capture(stream) else handle


def _keep_alive(
    request: Request, arrays: dict[str, Any], allocated: list[Any], stream: Stream | None
) -> None:
    """The caller never sees the workspaces or the tables, so it cannot keep them."""
    model, routes = request.views[0], request.routes
    handle = streams.choose(stream, [model], model.device)
    tables = routes.tables if routes and routes.home is not None else []
    if driver.is_capturing(handle):
        if memory := tables + ([] if model.library.manages_capture(stream) else allocated):
            driver.keep_with_graph(handle, memory)
    elif not model.library.current_stream():
        driver.keep_alive(model.device, handle, arrays)
    elif routes and tables and routes.home != handle:
        driver.keep_alive(model.device, handle, tables)


def _seen_as(view: View, spec: ArraySpec) -> Any:
    """The plan sees transposed weights as they are stored, and usual strides on axes of one."""
    if (view.shape, view.strides) == (spec.shape, spec.strides):
        return view.array
    return view.library.reshape(view, spec.shape)
