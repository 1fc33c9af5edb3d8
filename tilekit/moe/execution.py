"""Carries a plan out: allocates, launches, and keeps the memory alive."""

from dataclasses import replace
from typing import Any

from .. import backends, driver
from ..arrays import ArraySpec, Stream, View, contiguous, parse_stream
from ..backends.cuda import streams
from ..core.arguments import common_device, require_storage
from ..core.backend import Backend
from ..serving import operations
from .plan import Machine, Plan, plan
from .requests import Request, Routes


def prepare(request: Request, stream: Stream | None) -> tuple[Backend, Plan]:
    device = common_device(placed := request.placed())
    require_storage(placed)
    backend = backends.resolve(device, stream)
    return backend, plan(request.operation, request.tokens, Machine.at(backend))


def run(request: Request, stream: Any, joined: bool = False) -> dict[str, Any]:
    """Returns every array of the plan.

    A `joined` stream is ordered with the current one before and after, so memory is taken there.
    """
    stream, model = parse_stream(stream), request.views[0]
    _, work = prepare(request, stream)
    used = (view for view in request.views if view.name in work.arrays)
    arrays = {
        view.name: _seen_as(view, work.arrays[view.name], work.dtypes[view.name]) for view in used
    }
    arrays |= request.tables()
    allocated, home = [], None if joined else stream
    for name, spec in work.arrays.items():
        if name not in arrays:
            arrays[name] = model.library.allocate(model, spec.shape, work.dtypes[name], home)
            allocated.append(arrays[name])
    for step in work.steps:
        step.kernel.launch(step.grid, stream, tuple(step.arguments(arrays)), step.early)
    if work.steps:
        operations.record(request.operation, range(request.tokens, request.tokens + 1))
        if model.device >= 0:
            handle = streams.choose(stream, [model], model.device)
            keep_alive(model, handle, stream, request.routes, allocated)
            if not model.library.current_stream():  # so it frees memory in no stream's order
                driver.keep_alive(model.device, handle, arrays)
    return arrays


def keep_alive(
    model: View, handle: int, stream: Stream | None, routes: Routes | None, allocated: list[Any]
) -> None:
    """The caller never sees the workspaces or the tables, so it cannot keep them."""
    tables = routes.tables if routes and routes.home is not None else []
    if driver.is_capturing(handle):
        if memory := tables + ([] if model.library.manages_capture(stream) else allocated):
            driver.keep_with_graph(handle, memory)
    elif routes and tables and routes.home != handle:
        driver.keep_alive(model.device, handle, tables)


def _seen_as(view: View, spec: ArraySpec, dtype: str) -> Any:
    """The plan sees transposed weights as they are stored, and usual strides on axes of one."""
    if view.dtype != dtype:
        return replace(view, shape=spec.shape, strides=contiguous(spec.shape), dtype=dtype)
    if (view.shape, view.strides) == (spec.shape, spec.strides):
        return view.array
    return view.library.reshape(view, spec.shape)
