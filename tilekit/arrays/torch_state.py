"""What torch is doing with a call: recording it, tracing it, or running it without data.

Nothing here imports torch. torch.compile traces these functions, and must not see `sys.modules`:
it would walk all of it, and crash if another thread imported meanwhile.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from .spec import ArraySpec

F = TypeVar("F", bound=Callable[..., Any])
torch: Any = None
"""The module, once `_has_torch` has said that there is one."""
accepts_fakes = ContextVar("tilekit.accepts_fakes", default=False)
"""Whether a meta or fake tensor stands for an array, as an ArraySpec does."""


def _constant_when_traced(function: F) -> F:
    """As torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_when_traced
def _has_torch() -> bool:
    global torch
    if torch is None and hasattr(module := sys.modules.get("torch"), "compiler"):
        torch = module  # only now, since another thread may be half way through importing it
    return torch is not None


@_constant_when_traced
def _has_tracer() -> bool:
    return "torch._dynamo" in sys.modules and (torch is not None or _has_torch())


def is_tensor(value: Any) -> bool:
    return _has_torch() and isinstance(value, torch.Tensor)


def is_recorded(values: Iterable[Any]) -> bool:
    """Whether autograd must see a call with these arguments, in either of its modes."""
    if not _has_torch():
        return False
    forward_ad = torch.autograd.forward_ad
    is_forward_mode = forward_ad._current_level >= 0
    if is_forward_mode or torch.is_grad_enabled():
        for value in values:
            if value is not None and isinstance(value, torch.Tensor):
                has_tangent = is_forward_mode and forward_ad.unpack_dual(value).tangent is not None
                if value.requires_grad or has_tangent:
                    return True
    return False


def needs_op(array: Any) -> bool:
    """Whether a call with this array must go through a torch op: it is traced, meta or fake."""
    return is_tensor(array) and (
        torch.compiler.is_compiling() or (is_fake(array) and not accepts_fakes.get())
    )


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_meta


def autograd_in_this_thread() -> AbstractContextManager[Any]:
    """A backward pass on a GPU would else run in a thread that has other modes."""
    return torch.autograd.set_multithreading_enabled(False) if _has_torch() else nullcontext()


def spec_of(tensor: Any) -> ArraySpec:
    """A symbolic size gives the value that it is being traced with, and stays symbolic."""
    shape, strides = (tuple(map(example_of, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return ArraySpec(shape, tensor.dtype, strides=strides)


def example_of(number: Any) -> Any:
    """None for a symbolic number that depends on data."""
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.hint if is_symbolic else number


def is_tracing() -> bool:
    """Whether torch.compile reads the caller's code, or would read what it calls.

    It skips a frame that holds no tensor, and not that frame's callees.
    """
    return _has_tracer() and (
        torch.compiler.is_dynamo_compiling()
        or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
    )


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Breaks the graph. The function that this returns runs as plain Python."""
    torch._dynamo.graph_break(
        msg="A kernel launch breaks the graph. Wrap the function that launches it in"
        " tilekit.custom_op."
    )
    return torch.compiler.disable(function)
