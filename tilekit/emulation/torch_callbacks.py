"""Takes the pretended GPU to the places where torch calls a program back, and out of its compiler.

A mode belongs to one thread, and is off inside the calls that it handles, such as backward.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from .patches import Patches
from .torch_placement import is_on_gpu, put_on_gpu, tensors

Enter = Callable[[], AbstractContextManager[Any]]
_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeImplicitAutograd", "")
compiling_for_cpu = ContextVar("tilekit.compiling_for_cpu", default=False)
"""Meanwhile no GPU is claimed, since torch's compiler would start CUDA to look at it."""


def install(patches: Patches, torch: Any, placement: Any) -> None:
    installed = [True]
    patches.callback(installed.clear)  # ops that were registered meanwhile live on

    def is_active() -> bool:
        stack = torch.overrides._get_current_function_mode_stack()
        return any(isinstance(mode, placement) for mode in stack)

    def enter() -> AbstractContextManager[Any]:
        return placement() if installed and not is_active() else nullcontext()

    patches.enter_context(placement())
    _in_threads(patches, enter)
    _in_backward(patches, torch, enter)
    _in_custom_ops(patches, torch, enter)
    _around_compile(patches, torch, placement)


def _in_threads(patches: Patches, enter: Enter) -> None:
    def start(thread: threading.Thread, original: Any = threading.Thread.start) -> None:
        run = thread.run

        def placed() -> None:
            with enter():
                run()

        thread.run = placed  # type: ignore[method-assign]
        original(thread)

    patches.attribute(threading.Thread, "start", start)


def _in_backward(patches: Patches, torch: Any, enter: Enter) -> None:
    node_type = torch.autograd.function.BackwardCFunction

    def apply(node: Any, *grads: Any, original: Any = node_type.apply) -> Any:
        for grad in tensors(grads) if getattr(node, "_tilekit_cuda", False) else ():
            put_on_gpu(grad)
        with enter():
            return original(node, *grads)

    patches.attribute(node_type, "apply", apply)


def _in_custom_ops(patches: Patches, torch: Any, enter: Enter) -> None:
    """The dispatcher sees only CPU tensors, so the CPU's entry chooses among an op's kernels."""
    original = torch.library.Library.impl
    registered: dict[str, dict[str, tuple[Any, Any]]] = defaultdict(dict)

    def kernels(name: str) -> dict[str, Callable[..., Any]]:
        """By dispatch key. A kernel goes when its library is destroyed."""
        own = registered[name].items()
        return {key: kernel for key, (library, kernel) in own if getattr(library(), "m", None)}

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key = dispatch_key or library.dispatch_key
        is_ours = isinstance(op_name, str) and library.ns not in ("aten", "prims")
        if not is_ours or key not in ("CPU", "CUDA", *_ANY_DEVICE) or options.get("with_keyset"):
            return original(library, op_name, fn, dispatch_key, **options)
        if fn is torch.library.fallthrough_kernel:
            return original(library, op_name, fn, dispatch_key, **options)
        name = f"{library.ns}::{op_name.rpartition('::')[2]}"
        has_entry = not kernels(name).keys().isdisjoint(["CPU", "CUDA"])

        def placed(*args: Any, **kwargs: Any) -> Any:
            with enter():
                return fn(*args, **kwargs)

        def choose(*args: Any, **kwargs: Any) -> Any:
            order = ("CUDA",) * any(map(is_on_gpu, tensors(args, kwargs))) + ("CPU", *_ANY_DEVICE)
            if kernel := next(filter(None, map(kernels(name).get, order)), None):
                return kernel(*args, **kwargs)
            raise NotImplementedError(f"{name} has only a CUDA kernel, and got CPU tensors.")

        registered[name][key] = weakref.ref(library), placed
        if key != "CPU":
            original(library, op_name, placed, key, **options)
        if key == "CPU" and not has_entry:
            original(library, op_name, choose, "CPU", **options)
        elif key == "CUDA" and not has_entry and not _has_cpu_kernel(torch, name):
            original(library, op_name, choose, "CPU")
        return None

    patches.attribute(torch.library.Library, "impl", impl)


def _has_cpu_kernel(torch: Any, name: str) -> bool:
    exists = torch._C._dispatch_has_kernel(name)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


def _around_compile(patches: Patches, torch: Any, placement: Any) -> None:
    """Calls with tensors of the pretended GPU run eagerly. Others are compiled, with no mode on."""
    original = torch.compile

    def guard(compiled: Any, eager: Any) -> Any:
        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            state = eager.parameters() if isinstance(eager, torch.nn.Module) else ()
            if any(map(is_on_gpu, tensors(args, kwargs, list(state)))):
                return eager(*args, **kwargs)
            is_on_top = isinstance(torch.overrides._get_current_function_mode(), placement)
            token = compiling_for_cpu.set(True)
            try:
                with torch.overrides._pop_mode_temporarily() if is_on_top else nullcontext():
                    return compiled(*args, **kwargs)
            finally:
                compiling_for_cpu.reset(token)

        return call

    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        if (compiled := original(model, **options)) is model:
            return model
        if not isinstance(compiled, torch.nn.Module):
            return guard(compiled, model)
        compiled.forward = guard(compiled.forward, model)
        return compiled

    patches.attribute(torch, "compile", compile)
