"""Carries a plan out: allocates, launches, and keeps the memory alive."""

from typing import Any

from .. import backends, driver
from ..arrays import ArraySpec, View, dtypes, parse_stream
from ..backends.cuda import streams
from ..core.arguments import common_device, require_storage
from ..serving import operations
from .plan import Machine, plan
from .requests import Request


def run(request: Request, stream: Any) -> dict[str, Any]:
    """Returns every array of the plan."""
    stream, placed, model = parse_stream(stream), request.placed(), request.views[0]
    device = common_device(placed)
    require_storage(placed)
    backend = backends.resolve(device, stream)
    machine = Machine.of(backend.target.architecture, backend.multiprocessors())
    work = plan(request.operation, request.tokens, machine)
    arrays = {view.name: _seen_as(view, work.arrays[view.name]) for view in request.views}
    arrays |= request.tables()
    for name, spec in work.arrays.items():
        if name not in arrays:
            dtype = dtypes.require(name, spec.dtype)
            arrays[name] = model.library.allocate(model, spec.shape, dtype, stream)
    for step in work.steps:
        step.launcher._on(stream)(*step.arguments(arrays))
    if work.steps:
        operations.record(request.operation, range(request.tokens, request.tokens + 1))
        if device >= 0 and not model.library.current_stream():
            driver.keep_alive(device, streams.choose(stream, [model], device), arrays)
    return arrays


def _seen_as(view: View, spec: ArraySpec) -> Any:
    """An axis of length 1 may have any stride, and the plan's keys assume the usual one."""
    if (view.shape, view.strides) == (spec.shape, spec.strides):
        return view.array
    return view.library.reshape(view, spec.shape)
